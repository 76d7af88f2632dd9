"""Adds up what the latest tokens showed, and tells rounding from a fault.

Only a fixed number of tokens count, and every test asks for a size. So the bias that rounding
has cannot become significant, however long a server runs.
"""

import collections
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.live.measuring import Measured
from vllm_toy.oracle.modules.row_errors import WIDEST_NOISE
from vllm_toy.oracle.modules.sample import Sample
from vllm_toy.reference.routing import TIED_NOISE

# docs/method.md says how these were set. The first three are multiples of the noise.
ROW_LIMIT = 8.0  # For one token.
_MEDIAN_LIMITS = {8: 2.6, 32: 1.7}  # For the median of so many tokens in one phase.
STILL_OFF = 1.4  # Old tokens alone prove nothing of this pass.
_GAIN_LIMIT = 4.0  # In roundings.
_GAIN_IN_NOISE = 0.5
_GAIN_SIGNIFICANCE = 6.0  # In standard errors.
_GAIN_TOKENS = 8
_REMEMBERED = 64
_TOKENS_FOR_NOISE = 8
_FEW_TOKENS = 2


class _Row(NamedTuple):
    """One token. Each field is `[stations]`."""

    error: Tensor
    noise: Tensor
    gain: Tensor


@dataclass(frozen=True)
class Weighed:
    """Tensors are `[tokens, stations]`, for the tokens of one pass."""

    ratio: Tensor  # Error over noise. NaN is not judged.
    alone: Tensor  # Far off by itself.
    together: Tensor  # With earlier tokens, too far off or off in the same direction.
    excused: Tensor  # Far off, but another routing within rounding explains it.
    could_fail: Tensor  # [stations]: the noise leaves room for an error to show.

    @property
    def wrong(self) -> Tensor:
        return self.alone | self.together

    @property
    def rests_on_few_tokens(self) -> bool:
        """Whether all that is wrong could be a token or two whose noise was underestimated."""
        return not self.together.any() and 0 < int(self.alone.any(dim=1).sum()) <= _FEW_TOKENS


class Evidence:
    """For one list of stations."""

    def __init__(self, rounding: float, has_float8: bool = False) -> None:
        self._rounding = rounding
        # Float8 weights are rounded once for all tokens, which can look like a gain.
        self._gain_in_noise = 1.0 if has_float8 else _GAIN_IN_NOISE
        self._noises: collections.deque[Tensor] = collections.deque(maxlen=_REMEMBERED)
        # An input, a vector of weights and the result are rounded, and no op disturbs those.
        self._floor = math.sqrt(3) * rounding
        self._typical = torch.tensor(self._floor)
        # By phase, and then by token id: the same token repeats its rounding errors.
        self._rows: dict[bool, dict[int, _Row]] = {False: {}, True: {}}

    @property
    def knows_noise(self) -> bool:
        return len(self._noises) >= _TOKENS_FOR_NOISE

    def ratio(self, error: Tensor, noise: Tensor) -> Tensor:
        """A few runs can make a row look quiet by chance, so none counts as quieter than most."""
        return error / torch.maximum(noise, self._typical)

    def weigh(self, sample: Sample, measured: Measured) -> Weighed:
        """To weigh the same tokens again replaces them."""
        noise = torch.zeros_like(measured.error) if measured.noise is None else measured.noise
        if measured.noise is not None:
            self._noises.extend(noise)
            medians = torch.stack(list(self._noises)).nanmedian(dim=0).values
            self._typical = medians.nan_to_num(0.0).clamp(min=self._floor)
        noise = noise.where(~measured.is_tied, noise.minimum(TIED_NOISE * self._typical))
        ratio = self.ratio(measured.error, noise)
        is_far = ratio > ROW_LIMIT
        excused = is_far & (self.ratio(measured.unexplained, noise) <= ROW_LIMIT)
        together = torch.zeros_like(is_far)
        is_decode = sample.tensors[keys.IS_DECODE]
        for phase in is_decode.unique().tolist():
            now = is_decode == phase
            rows = map(_Row, measured.error[now], noise[now], measured.gain[now])
            token_ids = sample.tensors[keys.TOKEN_IDS][now].tolist()
            recent = self._remember(phase, dict(zip(token_ids, rows, strict=True)))
            is_off = self._is_too_large(recent) & (_median(ratio[now]) > STILL_OFF)
            has_gain = _median(measured.gain[now]) / self._common_gain(recent.gain) > 0.5
            together[now] = (is_off | has_gain) & ~ratio[now].isnan()
        return Weighed(ratio, is_far & ~excused, together, excused, self._typical < WIDEST_NOISE)

    def _remember(self, phase: bool, new: dict[int, _Row]) -> _Row:
        """Return all that count, as `[tokens, stations]` with the newest last."""
        older = [item for item in self._rows[phase].items() if item[0] not in new]
        self._rows[phase] = dict([*older, *new.items()][-_REMEMBERED:])
        return _Row(*map(torch.stack, zip(*self._rows[phase].values(), strict=True)))

    def _is_too_large(self, recent: _Row) -> Tensor:
        ratio = self.ratio(recent.error, recent.noise)
        is_off = torch.zeros(ratio.shape[1], dtype=torch.bool)
        for count, limit in _MEDIAN_LIMITS.items():
            newest = _newest(ratio, count)
            is_off |= (_count(newest) == count) & (_median(newest) > limit)
        return is_off

    def _common_gain(self, gains: Tensor) -> Tensor:
        """`[stations]`: NaN where there is none."""
        least = (self._gain_in_noise * self._typical).clamp(min=_GAIN_LIMIT * self._rounding)
        found = torch.full(gains.shape[1:], math.nan)
        for limit in (_REMEMBERED, _GAIN_TOKENS):
            newest = _newest(gains, limit)
            count = _count(newest)
            middle = _median(newest)
            standard_error = 1.25 * 1.48 * _median((newest - middle).abs()) / count.sqrt()
            is_clear = middle.abs() > torch.maximum(least, _GAIN_SIGNIFICANCE * standard_error)
            found = middle.where(is_clear & (count >= _GAIN_TOKENS), found)
        return found


def _newest(x: Tensor, count: int) -> Tensor:
    """`x`, with NaN for all but the last `count` numbers of each column."""
    from_the_end = (~x.isnan()).flip(0).cumsum(dim=0).flip(0)
    return x.where(from_the_end <= count, math.nan)


def _count(x: Tensor) -> Tensor:
    return (~x.isnan()).sum(dim=0)


def _median(x: Tensor) -> Tensor:
    return x.nanmedian(dim=0).values
