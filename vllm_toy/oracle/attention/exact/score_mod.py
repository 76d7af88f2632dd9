"""Puts a caller's `score_mod` into a block."""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact.formula import Chunk
from vllm_toy.oracle.attention.exact.visibility import HIDING_BIAS
from vllm_toy.oracle.attention.problem import ScoreFunction

# Large enough to survive a function that works in float32.
_NUDGE = 2**-10


def with_score_mod(chunk: Chunk, score_mod: ScoreFunction) -> Chunk:
    """A score that it sends to minus infinity hides its key, as in an additive mask."""

    def raw(products: Tensor) -> Tensor:
        return score_mod(products, chunk.cells, chunk.keys)

    def finite(products: Tensor) -> Tensor:
        return raw(products).nan_to_num_(0, 0, HIDING_BIAS).clamp_(min=HIDING_BIAS)

    products = chunk.products()
    scores = raw(products)
    hidden = scores <= HIDING_BIAS
    if chunk.hidden is not None:
        hidden |= chunk.hidden
    num_visible = (~hidden).count_nonzero(dim=-1)
    sees_non_finite = chunk.sees_non_finite | (~scores.isfinite() & ~hidden).any(dim=-1)

    # The gentler side, so that a step in the function does not count as a slope.
    rise = raw(products + _NUDGE).sub_(scores).abs_()
    fall = raw(products - _NUDGE).sub_(scores).abs_()
    slope = torch.minimum(rise, fall).div_(_NUDGE).nan_to_num_(0, 0).masked_fill_(hidden, 0)
    return replace(
        chunk,
        hidden=hidden,
        num_visible=num_visible,
        sees_non_finite=sees_non_finite & (num_visible > 0),
        score_mod=finite,
        score_gain=slope.amax(dim=-1).clamp_(min=1),
    )
