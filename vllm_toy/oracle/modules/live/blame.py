"""Names the part and the cause behind a station that is wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Explanation
from vllm_toy.oracle.modules.live.history import STILL_OFF, Weighed
from vllm_toy.oracle.modules.live.measuring import Measured, run_along
from vllm_toy.oracle.modules.live.sampled import Follower, Route, Station
from vllm_toy.reference.layout import LOGITS, AttentionTensor, PartId, PartKind, Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import Silence
from vllm_toy.reference.run import Finished
from vllm_toy.reference.source import attributed

_OPERANDS = {
    AttentionTensor.QUERY: "Q (times the scale)",
    AttentionTensor.KEY: "K",
    AttentionTensor.VALUE: "V",
}
_PROBE = 0.05
_STEPS = 3
_LEFT_OVER = 0.3  # Of the error, for a fit to explain it.
_AS_GOOD = 1.02
_SPANS = 2  # A small fault may pass its limit only a layer later.


class Blame(NamedTuple):
    part: PartId
    explanation: Explanation
    where: tuple[str, ...] = ()


class Lead(NamedTuple):
    """The wrong tokens at one point: one station, or those of Q, K and V."""

    measured: Measured
    weighed: Weighed
    places: list[int]  # Among the stations.
    tokens: Tensor  # A mask.

    @property
    def stations(self) -> list[Station]:
        return [self.measured.stations[place] for place in self.places]

    @property
    def worst(self) -> int:
        ratios = self.weighed.ratio[self.tokens][:, self.places].nanmedian(dim=0).values
        return self.places[int(ratios.nan_to_num(0.0).argmax())]

    @property
    def wrong(self) -> list[Station]:
        ratios = self.weighed.ratio[self.tokens].nanmedian(dim=0).values
        limit = max(STILL_OFF, _LEFT_OVER * float(ratios[self.worst].clamp(max=100)))
        places = [x for x in self.places if x == self.worst or ratios[x] > limit]
        return [self.measured.stations[place] for place in places]


def blame(reference: ReferenceModel, route: Route, lead: Lead) -> Blame:
    try:
        return _blame(reference, route, lead)
    except Exception as error:  # The tokens are wrong, whatever becomes of the search.
        evidence = f"The search for a cause broke off: {attributed(error)}."
        return Blame(lead.stations[0].parts[-1], Explanation(NO_KNOWN_FAULT.cause, evidence))


def _blame(reference: ReferenceModel, route: Route, lead: Lead) -> Blame:
    parts = lead.stations[0].parts
    operands = [_OPERANDS[station.inner] for station in lead.wrong if station.inner]
    where = [f"Attention's kernel gets a wrong {' and '.join(operands)}."] if operands else []
    fitted = _fit_gains(reference, route, lead) if len(parts) > 1 else None
    if fitted is not None:
        return fitted
    # Q, K and V all follow from one input, so a fault before it shows in each.
    if len(parts) == 1 or (operands and _others_are_right(lead)):
        return Blame(parts[-1], _plain_cause(lead), tuple(where))
    where.append(f"The fault most likely lies between {parts[0].name} and {parts[-1].name}.")
    explanation = _plain_cause(lead)
    glue = [part for part in parts if part.kind == PartKind.GLUE]
    is_last = parts[-1] == LOGITS or explanation.cause == "gain" or not glue
    return Blame(parts[-1] if is_last else glue[0], explanation, tuple(where))


def _others_are_right(lead: Lead) -> bool:
    ratios = lead.weighed.ratio[lead.tokens][:, lead.places].nanmedian(dim=0).values
    return bool(ratios.min() < STILL_OFF and ratios.max() > 2 * STILL_OFF)


def _plain_cause(lead: Lead) -> Explanation:
    place = lead.worst
    got = lead.measured.stations[place].got[lead.tokens]
    if not got.isfinite().all():
        return Explanation("non_finite", "Cause: NaN or infinity, though the input is finite.")
    if not got.any():
        return Explanation("zeros", "Cause: the wrong rows are zero.")
    error = lead.measured.error[lead.tokens, place]
    gain = lead.measured.gain[lead.tokens, place]
    common = gain.nanmedian()
    left_over = (error.square() - gain.square() + (gain - common).square()).clamp(min=0).sqrt()
    ratio = lead.weighed.ratio[lead.tokens, place]
    before = float(ratio.nanmedian())
    after = float((left_over / error * ratio).nanmedian())
    if _explains(before, after):
        return Explanation("gain", f"Cause: its result is {1 + common:.4g} times the right one.")
    return NO_KNOWN_FAULT


def _explains(before: float, after: float) -> bool:
    """Both are errors over their noise."""
    return after < max(min(STILL_OFF, 0.8 * before), _LEFT_OVER * before)


class _Scaled(Follower):
    """A run in which one part's result is too large, up to the last of a lead's stations."""

    def __init__(self, route: Route, part: PartId, gain: float, num_stations: int) -> None:
        super().__init__(route, Silence())
        self._scaled = part.name
        self._gain = gain
        self._num_stations = num_stations

    def visit(self, point: Point, x: Tensor) -> None:
        if len(self.followed.stations) >= self._num_stations:
            raise Finished
        if point.is_output and point.module == self._scaled:
            x.mul_(1 + self._gain)
        super().visit(point, x)


class _Fit(NamedTuple):
    part: PartId
    gain: float
    misfit: float  # The error that is left, over its noise.


def _fit_gains(reference: ReferenceModel, route: Route, lead: Lead) -> Blame | None:
    """Try a gain on each part that ran since the stations before."""
    error = _in_noise(lead, [station.got for station in lead.stations])
    if not error.isfinite().all():
        return None
    fits = _fit(reference, route, lead, dict.fromkeys(_candidates(lead), _PROBE), error)
    least = min(fit.misfit for fit in fits)
    best = [fit for fit in fits if fit.misfit <= _AS_GOOD * least]
    fit = best[-1]
    # The layers after a part do not pass a large gain on in proportion.
    for _ in range(_STEPS if abs(fit.gain) > 2 * _PROBE else 0):
        (fit,) = _fit(reference, route, lead, {fit.part: fit.gain}, error)
    if not _explains(_typical(error, lead), fit.misfit):
        return None
    evidence = f"Cause: its result is {1 + fit.gain:.3g} times the right one."
    where = [f"That was fitted to the error at {lead.stations[0].point.module}."]
    where += [f"A gain in {other.part.name} would look the same." for other in best[:-1]]
    return Blame(fit.part, Explanation("gain", evidence), tuple(where))


def _candidates(lead: Lead) -> list[PartId]:
    spans: list[tuple[PartId, ...]] = []
    for station in reversed(lead.measured.stations[: lead.places[0] + 1]):
        if spans and (station.is_followed or len(spans) == _SPANS):
            break
        if station.parts not in spans:
            spans.append(station.parts)
    parts = dict.fromkeys(part for span in reversed(spans) for part in span)
    return [part for part in parts if part.kind != PartKind.GLUE]


def _fit(
    reference: ReferenceModel, route: Route, lead: Lead, gains: dict[PartId, float], error: Tensor
) -> list[_Fit]:
    probes = {part: _Scaled(route, part, x, lead.places[-1] + 1) for part, x in gains.items()}
    reference.run([run_along(reference, route, Silence(), probe) for probe in probes.values()])
    fits = []
    for part, probe in probes.items():
        moved = _in_noise(lead, [probe.followed.stations[x].expected for x in lead.places])
        factor = float(((error * moved).sum() / moved.square().sum()).nan_to_num(0.0))
        fits.append(_Fit(part, factor * gains[part], _typical(error - factor * moved, lead)))
    return fits


def _in_noise(lead: Lead, values: Sequence[Tensor]) -> Tensor:
    """How far the lead's stations are from the reference, `[tokens, widths]`, over their noise."""
    pieces = []
    for place, station, x in zip(lead.places, lead.stations, values, strict=True):
        noise = lead.measured.error[:, place] / lead.weighed.ratio[:, place]
        size = station.expected.norm(dim=1)
        pieces.append(((x - station.expected) / (noise * size)[:, None])[lead.tokens])
    return torch.cat(pieces, dim=1)


def _typical(error: Tensor, lead: Lead) -> float:
    return float(error.norm(dim=1).median()) / len(lead.places) ** 0.5
