"""Names the part and the cause behind the wrong tokens at one point.

In a compiled model several parts run between two points. A gain is then fitted to each of them,
and the one that explains the error is named.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import ToyError
from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Explanation
from vllm_toy.oracle.modules import precision
from vllm_toy.oracle.modules.diagnosis import activation, plain_faults
from vllm_toy.oracle.modules.diagnosis.explain import broke_off
from vllm_toy.oracle.modules.judge import LEAST_GAIN, LIVE, STILL_OFF
from vllm_toy.oracle.modules.live.branches import in_noise
from vllm_toy.oracle.modules.live.sampled import SampledTokens
from vllm_toy.oracle.modules.replay import NOISY_RUNS, Comparison, Replay
from vllm_toy.oracle.modules.row_errors import RowErrors, measure_all, median
from vllm_toy.reference.layout import AttentionTensor, PartId, PartKind, Point
from vllm_toy.reference.noise import Roundings
from vllm_toy.reference.run import Finished

_OPERANDS = {
    AttentionTensor.QUERY: "Q (times the scale)",
    AttentionTensor.KEY: "K",
    AttentionTensor.VALUE: "V",
}
_PROBE = 0.05  # The gain that is tried first.
_STEPS = 3
_LEFT_OVER = 0.3  # Of the error, for a cause to explain it.
_AS_GOOD = 1.02
_AS_MUCH = 0.2  # Of what the best fit explains, an equal one may miss this share.
_FITTED_TOKENS = 64
_SPANS = 2  # A small fault may pass its limit only a layer later.
CAREFUL_REROUTINGS = 4  # Rerouted runs in any second look at live tokens.


class Blame(NamedTuple):
    part: PartId
    explanation: Explanation
    where: tuple[str, ...] = ()


@dataclass(frozen=True)
class WrongTokens:
    """The tokens that are wrong at one point: a module's edge, or a kernel's Q, K and V."""

    sampled: SampledTokens
    comparisons: Sequence[Comparison]  # These three are of the whole pass.
    errors: RowErrors
    ratio: Tensor
    places: list[int]  # This point's, among the comparisons.
    mask: Tensor  # [tokens]

    @property
    def first(self) -> Comparison:
        return self.comparisons[self.places[0]]

    @property
    def ratios(self) -> Tensor:
        """`[places]`: the median wrong token's error over its noise."""
        return median(self.ratio[self.mask][:, self.places])

    @property
    def worst(self) -> int:
        return self.places[int(self.ratios.nan_to_num(0.0).argmax())]

    def thinned(self) -> "WrongTokens":
        """Return only so many of the tokens as a fit needs."""
        tokens = self.mask.nonzero().flatten()
        kept = tokens[:: math.ceil(len(tokens) / _FITTED_TOKENS)]
        return replace(self, mask=torch.zeros_like(self.mask).index_fill(0, kept, True))

    def measured_again(self, replay: Replay, roundings: Roundings) -> RowErrors:
        """Run another replay of the same tokens, and return its errors at the worst place."""
        return measure_all([replay.run().comparisons[self.worst]], roundings).at(0)


def blame(wrong: WrongTokens) -> Blame:
    try:
        return _blame(wrong)
    except Exception as error:  # The tokens are wrong, whatever becomes of the search.
        return Blame(wrong.first.parts[-1], broke_off(error))


def _blame(wrong: WrongTokens) -> Blame:
    parts = wrong.first.parts
    fitted = _fit_gains(wrong) if len(parts) > 1 else None
    if fitted is not None:
        return fitted
    explanation = _plain_cause(wrong)
    operands = _wrong_operands(wrong)
    where = [f"Attention's kernel gets a wrong {' and '.join(operands)}."] if operands else []
    # Q, K and V all follow from one input, so a fault before it shows in each.
    is_one_right = wrong.ratios.min() < STILL_OFF and wrong.ratios.max() > 2 * STILL_OFF
    if len(parts) == 1 or (operands and is_one_right):
        return Blame(parts[-1], explanation, tuple(where))
    where.append(f"The fault most likely lies between {parts[0].name} and {parts[-1].name}.")
    glue = [part for part in parts if part.kind == PartKind.GLUE]
    is_last = parts[-1] == wrong.sampled.modules.output or explanation.cause == "gain" or not glue
    return Blame(parts[-1] if is_last else glue[0], explanation, tuple(where))


def _wrong_operands(wrong: WrongTokens) -> list[str]:
    ratios = dict(zip(wrong.places, wrong.ratios.tolist(), strict=True))
    limit = max(STILL_OFF, _LEFT_OVER * min(ratios[wrong.worst], 100))
    places = [x for x in wrong.places if x == wrong.worst or ratios[x] > limit]
    operands = (wrong.comparisons[place].operand for place in places)
    return [_OPERANDS[operand] for operand in operands if operand is not None]


def _plain_cause(wrong: WrongTokens) -> Explanation:
    evident = plain_faults.without_result(wrong.comparisons[wrong.worst].got[wrong.mask])
    if evident is not None:
        return evident
    errors = wrong.errors.at(wrong.worst)[wrong.mask]
    gain, left = errors.without_gain()
    if _explains(float(median(errors.ratio())), float(median(left / errors.budget()))):
        return Explanation("gain", f"Cause: its result is {1 + gain:.4g} times the right one.")
    return NO_KNOWN_FAULT


def _explains(before: float, after: float) -> bool:
    """Whether a cause takes enough of an error away. Both are errors over their noise."""
    return after < max(min(STILL_OFF, 0.8 * before), _LEFT_OVER * before)


def small_cause(wrong: WrongTokens) -> Explanation | None:
    """Return the cause of an error within bfloat16's noise: another activation, or that format."""
    sampled = wrong.sampled
    roundings = sampled.reference.roundings
    if roundings.coarser().of_ops == roundings.of_ops:  # Attention's logits are not computed here.
        return None

    def measure_with(coarse: Roundings) -> RowErrors:
        return wrong.measured_again(
            sampled.replay([coarse] * NOISY_RUNS, CAREFUL_REROUTINGS), coarse
        )

    errors = wrong.errors.at(wrong.worst)
    with contextlib.suppress(ToyError):  # If a further run fails, the bug stands.
        if precision.is_just_coarse(errors, wrong.mask, roundings, LIVE, measure_with, STILL_OFF):
            return _other_activation(wrong, errors) or precision.COARSER
    return None


def _other_activation(wrong: WrongTokens, errors: RowErrors) -> Explanation | None:
    reference = wrong.sampled.reference
    for name in activation.alternatives(reference.model):
        with activation.replaced(reference.model, name):
            other = wrong.measured_again(wrong.sampled.replay(), reference.roundings)
        if median(other.error / errors.error, wrong.mask) < _LEFT_OVER:
            return Explanation(activation.CAUSE, f"Cause: {activation.condition(name)}.")
    return None


class _GainFit(NamedTuple):
    part: PartId
    gain: float
    misfit: float  # The error that is left, over its noise.


def _fit_gains(wrong: WrongTokens) -> Blame | None:
    """Try a gain on each part that ran since the points before."""
    wrong = wrong.thinned()
    error = _in_noise(wrong, [wrong.comparisons[x].got[wrong.mask] for x in wrong.places])
    if not error.isfinite().all():
        return None
    before = _typical(error, wrong)
    fits = _fit(wrong, dict.fromkeys(_candidates(wrong), _PROBE), error)
    least = min(fit.misfit for fit in fits)
    margin = min((_AS_GOOD - 1) * least, _AS_MUCH * abs(before - least))
    best = [fit for fit in fits if fit.misfit <= least + margin]
    fit = best[-1]
    # The layers after a part do not pass a large gain on in proportion.
    for _ in range(_STEPS if abs(fit.gain) > 2 * _PROBE else 0):
        (fit,) = _fit(wrong, {fit.part: fit.gain}, error)
    # A clear gain in a small share of the stream takes little of the error away.
    is_clear = abs(fit.gain) > LEAST_GAIN * wrong.sampled.reference.roundings.of_ops
    if not _explains(before, fit.misfit) and not (is_clear and fit.misfit < min(before, STILL_OFF)):
        return None
    evidence = f"Cause: its result is {1 + fit.gain:.3g} times the right one."
    where = [f"That was fitted to the error at {wrong.first.point.module}."]
    where += [f"A gain in {other.part.name} would look the same." for other in best[:-1]]
    return Blame(fit.part, Explanation("gain", evidence), tuple(where))


def _candidates(wrong: WrongTokens) -> list[PartId]:
    spans: list[tuple[PartId, ...]] = []
    for comparison in reversed(wrong.comparisons[: wrong.places[0] + 1]):
        if spans and (comparison.is_forced or len(spans) == _SPANS):
            break
        if comparison.parts not in spans:
            spans.append(comparison.parts)
    parts = dict.fromkeys(part for span in reversed(spans) for part in span)
    return [part for part in parts if part.kind != PartKind.GLUE]


def _fit(wrong: WrongTokens, gains: Mapping[PartId, float], error: Tensor) -> list[_GainFit]:
    probes = {part: _with_gain(wrong, part, gain) for part, gain in gains.items()}
    wrong.sampled.reference.run([run for probe in probes.values() for run in probe.runs()])
    fits = []
    for part, probe in probes.items():
        moved = _in_noise(wrong, [probe.comparisons[place].expected for place in wrong.places])
        factor = float(((error * moved).sum() / moved.square().sum()).nan_to_num(0.0))
        fits.append(_GainFit(part, factor * gains[part], _typical(error - factor * moved, wrong)))
    return fits


def _with_gain(wrong: WrongTokens, part: PartId, gain: float) -> Replay:
    """Return a replay in which one part's result is too large, up to the wrong point."""

    def scale(point: Point, x: Tensor) -> None:
        if len(replay.comparisons) > wrong.places[-1]:
            raise Finished
        if point.is_output and point.module == part.name:
            x.mul_(1 + gain)

    replay = wrong.sampled.only(wrong.mask).replay(before=scale)
    return replay


def _in_noise(wrong: WrongTokens, values: Sequence[Tensor]) -> Tensor:
    """Return how far the wrong tokens' `values`, one for each place, are from the reference."""
    expected = [wrong.comparisons[place].expected[wrong.mask] for place in wrong.places]
    return in_noise(values, expected, wrong.errors.budget()[wrong.mask][:, wrong.places])


def _typical(error: Tensor, wrong: WrongTokens) -> float:
    return float(error.norm(dim=1).median()) / len(wrong.places) ** 0.5
