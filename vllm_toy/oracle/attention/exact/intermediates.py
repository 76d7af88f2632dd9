"""The reference's intermediate results, in full."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact.blocks import Block, blocks, collect
from vllm_toy.oracle.attention.problem import Cells, Problem

NAMES = (
    "qk_products",
    "scaled_logits",
    "unmasked_weights",
    "masked_logits",
    "masked_weights",
    "output",
)


def weights(problem: Problem, cells: Cells) -> Tensor:
    """`[h, r, keys]`. A row that sees NaN or infinity gives NaN."""
    return _by_key(problem, cells, lambda block: block.softmax().weights, 0.0)


def _by_key(
    problem: Problem, cells: Cells, measure: Callable[[Block], Tensor], hidden: float
) -> Tensor:
    shape = (len(cells.heads), len(cells.rows), problem.num_keys)
    result = torch.full(shape, hidden, dtype=torch.float64, device=problem.query.device)
    for block in blocks(problem, cells):
        part, keys = (
            measure(block).masked_fill_(block.poisoned[..., None], torch.nan),
            block.keys.to(result.device),
        )
        result[block.place].index_copy_(2, keys, part)
    return result


def compute(problem: Problem, name: str) -> Tensor:
    """`[B, H, L, keys]`, or `[B, H, L, Dv]` for the output."""
    if name in NAMES[:3]:
        fields = ("attn_mask", "window", "seq_lens", "key_indices", "alibi_slopes")
        problem = dataclasses.replace(problem, is_causal=False, **dict.fromkeys(fields))  # type: ignore[arg-type]
    if name == "qk_products":
        problem = dataclasses.replace(problem, scale=1.0, softcap=None)

    def of(cells: Cells) -> Tensor:
        if name == "output":
            return collect(
                problem,
                cells,
                lambda b: [b.softmax().output.masked_fill_(b.poisoned[..., None], torch.nan)],
            )[0]
        return (
            weights(problem, cells)
            if "weights" in name
            else _by_key(problem, cells, Block.logits, -torch.inf)
        )

    heads, rows = torch.arange(problem.num_heads), torch.arange(problem.num_rows)
    return torch.stack([of(Cells(batch, heads, rows)) for batch in range(len(problem.query))])
