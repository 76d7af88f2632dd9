"""The exact result and the steps that lead to it, in full.

A row that sees NaN or infinity gives NaN in all of them.
"""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact.blocks import chunks
from vllm_toy.oracle.attention.exact.formula import Chunk
from vllm_toy.oracle.attention.problem import Cells, Problem

INTERMEDIATES = (
    "qk_products",
    "scaled_logits",
    "unmasked_weights",
    "masked_logits",
    "masked_weights",
    "output",
)


def exact_logits(problem: Problem, cells: Cells) -> Tensor:
    """`[h, r, S]`."""
    result = problem.empty(cells, problem.num_keys).fill_(-torch.inf)
    for chunk in chunks(problem, cells):
        _put_by_key(result, chunk, chunk.logits())
    return result


def exact_weights(problem: Problem, cells: Cells) -> Tensor:
    """`[h, r, S]`."""
    result = problem.empty(cells, problem.num_keys).zero_()
    for chunk in chunks(problem, cells):
        _put_by_key(result, chunk, chunk.softmax().weights)
    return result


def exact_output(problem: Problem, cells: Cells) -> Tensor:
    """`[h, r, Dv]`."""
    result = problem.empty(cells, problem.value_size)
    for chunk in chunks(problem, cells):
        result[chunk.place] = _nan_if_non_finite(chunk, chunk.softmax().output)
    return result


def intermediate(problem: Problem, name: str) -> Tensor:
    """One of `INTERMEDIATES`: `[B, H, L, S]`, or `[B, H, L, Dv]` for the output."""
    unmasked = replace(problem.unmasked(), key_indices=None, alibi_slopes=None, score_mod=None)
    unscaled = replace(unmasked, scale=1.0, softcap=None)
    step, variant = {
        "qk_products": (exact_logits, unscaled),
        "scaled_logits": (exact_logits, unmasked),
        "unmasked_weights": (exact_weights, unmasked),
        "masked_logits": (exact_logits, problem),
        "masked_weights": (exact_weights, problem),
        "output": (exact_output, problem),
    }[name]
    entries = [step(variant, variant.cells(batch)) for batch in range(variant.batch_size)]
    return torch.stack(entries)


def _nan_if_non_finite(chunk: Chunk, part: Tensor) -> Tensor:
    return part.masked_fill_(chunk.sees_non_finite[..., None], torch.nan)


def _put_by_key(result: Tensor, chunk: Chunk, part: Tensor) -> None:
    """Write `part`, `[h, r, c]`, to the columns of the block's keys."""
    columns = chunk.keys.to(result.device)
    result[chunk.place].index_copy_(2, columns, _nan_if_non_finite(chunk, part))
