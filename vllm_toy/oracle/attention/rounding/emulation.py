"""Emulated kernels, for rounding errors that the budgets' formulas cannot see.

The formulas take errors to be independent. Equal or nearly equal logits round the same way, and
tiny weights all underflow to zero. An emulated kernel suffers the same. Each one rounds on a
stretched grid, so that no value is exact by luck.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact.blocks import Block
from vllm_toy.oracle.attention.rounding.tight_budget import Arithmetic
from vllm_toy.oracle.precision import Precision

_STRETCHES = (1.0, 0.93, 0.81, 0.71, 0.62, 0.55)


def _round(x: Tensor, precision: Precision, stretch: float, truncate: bool) -> Tensor:
    return precision.round(x * stretch, truncate).div_(stretch)


def sound_outputs(block: Block, arithmetic: Arithmetic) -> Iterator[Tensor]:
    """Outputs of kernels that keep logits in float32 and round the weights."""
    precision = arithmetic.precision
    for index, stretch in enumerate(_STRETCHES):
        truncate = precision.truncates and index < 2
        query, key, value = block.query, block.key, block.value
        if arithmetic.rounds_inputs:
            query, key, value = (
                _round(x, precision, stretch, truncate) for x in (query, key, value)
            )
        logits = _finish_logits(block, query @ key.mT * block.scale, lambda x: x)
        softmax = block.softmax(logits)
        # Fused kernels round weights relative to the largest; others after normalising, which
        # float8 has no range for.
        unit = (softmax.top_logit - softmax.log_sum).exp().clamp_(min=1e-300)[..., None]
        if index % 2 and precision.result is precision:
            unit = torch.ones_like(unit)
        yield (_round(softmax.weights / unit, precision, stretch, truncate) @ value) * unit


def _finish_logits(block: Block, scores: Tensor, rounded: Callable[[Tensor], Tensor]) -> Tensor:
    if block.softcap:
        scores = rounded(rounded(rounded(scores / block.softcap).tanh()) * block.softcap)
    if block.bias is not None:
        scores = rounded(scores + rounded(block.bias))
    return block.hide(scores)


def rounded_logits(
    block: Block, precision: Precision, where: str, stretch: float = 1.0, truncate: bool = False
) -> Tensor:
    """Logits with the roundings that `where` names, one of `SHORTCUTS` or "everywhere"."""

    def rounded(x: Tensor) -> Tensor:
        return _round(x, precision, stretch, truncate)

    query, key, scale = block.query, block.key, block.scale
    match where:
        case "query":
            return _finish_logits(block, rounded(query * scale) @ key.mT, lambda x: x)
        case "scaled":
            scores = rounded(query @ key.mT * scale)
        case "products":
            scores = rounded(rounded(query @ key.mT) * scale)
        case _:
            scores = rounded(
                rounded(rounded(query * 0.77) @ rounded(key * 0.87).mT) * (scale / 0.77 / 0.87)
            )
    return _finish_logits(block, scores, rounded)


# The usual ways in which logits lose precision, with what to say about each.
SHORTCUTS = {
    "products": "Q times K is rounded to {dtype}, then scaled",
    "scaled": "the logits are rounded to {dtype}",
    "query": "Q is scaled in {dtype} before the product",
}


def coarse_outputs(
    block: Block, arithmetic: Arithmetic, truncating: bool = True
) -> Iterator[Tensor]:
    """Outputs of kernels that round every intermediate."""
    precision = arithmetic.precision
    variants = [(stretch, False) for stretch in _STRETCHES]
    if truncating:
        variants += [(stretch, True) for stretch in _STRETCHES[::2]]
    for stretch, truncate in variants:
        logits = rounded_logits(block, precision.result, "everywhere", stretch, truncate)
        weights = block.softmax(logits).weights
        yield _round(weights, precision.result, stretch, truncate) @ block.value
