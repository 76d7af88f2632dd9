"""The exact result and the steps that lead to it, in full.

A row that sees NaN or infinity gives NaN in all of them.
"""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact.blocks import blocks
from vllm_toy.oracle.attention.exact.formula import Block
from vllm_toy.oracle.attention.problem import Cells, Problem

NAMES = (
    "qk_products",
    "scaled_logits",
    "unmasked_weights",
    "masked_logits",
    "masked_weights",
    "output",
)


def logits(problem: Problem, cells: Cells) -> Tensor:
    """`[h, r, S]`."""
    result = problem.empty(cells, problem.num_keys).fill_(-torch.inf)
    for block in blocks(problem, cells):
        _put_by_key(result, block, block.logits())
    return result


def weights(problem: Problem, cells: Cells) -> Tensor:
    """`[h, r, S]`."""
    result = problem.empty(cells, problem.num_keys).zero_()
    for block in blocks(problem, cells):
        _put_by_key(result, block, block.softmax().weights)
    return result


def output(problem: Problem, cells: Cells) -> Tensor:
    """`[h, r, Dv]`."""
    result = problem.empty(cells, problem.value_size)
    for block in blocks(problem, cells):
        result[block.place] = _mark_poisoned(block, block.softmax().output)
    return result


def compute(problem: Problem, name: str) -> Tensor:
    """One of `NAMES`: `[B, H, L, S]`, or `[B, H, L, Dv]` for the output."""
    unmasked = replace(problem.unmasked(), key_indices=None, alibi_slopes=None, score_mod=None)
    unscaled = replace(unmasked, scale=1.0, softcap=None)
    step, variant = {
        "qk_products": (logits, unscaled),
        "scaled_logits": (logits, unmasked),
        "unmasked_weights": (weights, unmasked),
        "masked_logits": (logits, problem),
        "masked_weights": (weights, problem),
        "output": (output, problem),
    }[name]
    entries = [step(variant, variant.cells(batch)) for batch in range(variant.batch_size)]
    return torch.stack(entries)


def _mark_poisoned(block: Block, part: Tensor) -> Tensor:
    return part.masked_fill_(block.poisoned[..., None], torch.nan)


def _put_by_key(result: Tensor, block: Block, part: Tensor) -> None:
    """Write `part`, `[h, r, c]`, to the columns of the block's keys."""
    columns = block.keys.to(result.device)
    result[block.place].index_copy_(2, columns, _mark_poisoned(block, part))
