"""Judges sample after sample from one engine, at the least cost that is safe."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import ToyError
from vllm_toy.oracle.finding import Explanation, Finding, Verdict
from vllm_toy.oracle.modules import boundaries
from vllm_toy.oracle.modules import precision as coarseness
from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.diagnosis import activation
from vllm_toy.oracle.modules.live.blame import Blame, Lead, blame
from vllm_toy.oracle.modules.live.history import ROW_LIMIT, STILL_OFF, Evidence, Weighed
from vllm_toy.oracle.modules.live.measuring import Measured, measure
from vllm_toy.oracle.modules.live.sampled import Followed, Parts, Route
from vllm_toy.oracle.modules.sample import Sample
from vllm_toy.reference import routing
from vllm_toy.reference.checkpoint import rope_parameters_of
from vllm_toy.reference.layout import (
    AT_LOGITS,
    AttentionTensor,
    EngineModules,
    PartId,
    PartKind,
    Point,
)
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.module_map import match_modules
from vllm_toy.reference.noise import allowed_noise

_TOP_LOGITS = 16
_OTHER_LOGITS = 48
_ROUTINE_RUNS = 1  # With noise. A row's width averages out most of what more would.
_CAREFUL_RUNS = 3
# Along a path, a few tokens are very sensitive in one direction, which three runs can all miss.
_DECIDING_RUNS = 16
_CAREFUL_REROUTINGS = 4
_DECIDING_REROUTINGS = 8
_PASSES_PER_NOISE = 16
_PASSES_PER_FIT = 16
_LEFT_BY_A_CAUSE = 0.3  # Of the error.
_COARSER = Explanation("coarser_dtype", "Cause: it is computed as coarsely as in bfloat16.")


class Failure(NamedTuple):
    part: PartId
    finding: Finding
    tokens: list[int]  # Their places in the sample.


class Check(NamedTuple):
    ratio: float  # The worst token's error over a token's limit.
    rows: int


@dataclass(frozen=True)
class Judged:
    followed: Followed
    by_part: dict[PartId, Check]  # Of those that were judged.
    failures: list[Failure]
    num_tied: int  # Tokens that were excused somewhere.
    num_hidden: int  # Tokens that a fault kept from later stations.
    logit_error: float | None  # The largest among the judged logits, if there are any.
    # By part: the experts that the tokens were routed to, and how many there are.
    experts: dict[str, tuple[list[int], int]]


class _Look(NamedTuple):
    route: Route
    measured: Measured
    weighed: Weighed


class Judge:
    def __init__(self, reference: ReferenceModel, engine: EngineModules) -> None:
        self._reference = reference
        self._engine = engine
        self._parts = Parts.of(reference)
        self._passes = 0
        self._generator = torch.Generator().manual_seed(0)
        self._matches: dict[tuple[str, ...], dict[str, str]] = {}
        self._evidence: dict[tuple[str, ...], Evidence] = collections.defaultdict(
            lambda: Evidence(reference.roundings.of_ops, reference.roundings.has_float8)
        )
        self._blames: dict[Point, tuple[int, Blame]] = {}
        self.unshared: frozenset[Point] = frozenset()  # Where the engine draws other lines.
        self.left_out = (
            (AttentionTensor.QUERY, AttentionTensor.KEY) if _has_dynamic_rope(reference) else ()
        )

    def warm_up(self) -> None:
        """Read every layer once, and fail now if the model cannot run."""
        token = {
            name: torch.zeros(1, dtype=torch.long) for name in (keys.TOKEN_IDS, keys.POSITIONS)
        }
        measure(self._reference, self._route(Sample(token, [], {})))

    @torch.no_grad()
    def judge(self, sample: Sample) -> Judged:
        look = self._first_look(self._route(sample))
        if look.weighed.wrong.any():
            look = self._with_right_boundaries(self._look(look.route, _CAREFUL_RUNS))
        if look.weighed.rests_on_few_tokens:
            look = self._with_surer_noise(look)
        self._passes += 1
        is_hidden = _after_a_fault(look)
        ratio = look.weighed.ratio.where(~(is_hidden | look.weighed.excused), torch.nan)
        ratio = ratio.where(look.weighed.could_fail, torch.nan)
        leads = list(_leads(look, is_hidden))
        points = {lead.stations[0].point for lead in leads}
        self._blames = {point: x for point, x in self._blames.items() if point in points}
        by_part = _by_part(look.measured, ratio)
        for lead in leads:  # Of the parts that ran together, none has passed.
            for part in lead.stations[0].parts:
                by_part.pop(part, None)
        failures: dict[PartId, Failure] = {}
        for failure in (self._failure(look.route, lead) for lead in leads):
            earlier = failures.get(failure.part)
            if earlier is None or earlier.finding.verdict != Verdict.BUG:
                failures[failure.part] = failure
                by_part[failure.part] = Check(failure.finding.budget_ratio, len(sample))
        is_lost = is_hidden | look.weighed.ratio.isinf()
        return Judged(
            followed=look.measured.followed,
            by_part=by_part,
            failures=list(failures.values()),
            num_tied=int(look.weighed.excused.any(dim=1).sum()),
            num_hidden=int(is_lost.any(dim=1).sum()),
            logit_error=_logit_error(look.measured, ratio),
            experts=self._experts(look),
        )

    def _experts(self, look: _Look) -> dict[str, tuple[list[int], int]]:
        tokens = torch.arange(len(look.route.sample))
        experts = {}
        for station in look.measured.stations:
            parts = [part.name for part in station.parts if part.kind == PartKind.EXPERTS]
            used = routing.used_experts(self._reference.model, station.choices, tokens)
            if len(parts) == len(used) == 1:
                (mask,) = used.values()
                experts[parts[0]] = (mask.nonzero().flatten().tolist(), len(mask))
        return experts

    def _route(self, sample: Sample) -> Route:
        called = tuple(sample.called)
        if called not in self._matches:
            engine = self._engine._replace(called=called)
            self._matches[called] = match_modules(self._reference, engine)
        matches = self._matches[called]
        columns = self._columns(sample)
        return Route(self._parts, sample, matches, columns, self.left_out, self.unshared)

    def _columns(self, sample: Sample) -> Tensor:
        """The device's best, and others by chance, in case it lost a part of the vocabulary."""
        logits = sample.tensors.get(keys.LOGITS)
        if logits is None:
            return torch.zeros(len(sample), 1, dtype=torch.long)
        size = min(logits.shape[1], self._reference.model.config.get_text_config().vocab_size)
        masked = torch.tensor(self._reference.formats.masked_token_ids, dtype=torch.long)
        allowed = torch.arange(size)[~torch.isin(torch.arange(size), masked)]
        best = allowed[logits[:, allowed].float().topk(min(len(allowed), _TOP_LOGITS)).indices]
        others = allowed[torch.randint(len(allowed), (1, _OTHER_LOGITS), generator=self._generator)]
        return torch.cat([best, others.expand(len(sample), -1)], dim=1)

    def _first_look(self, route: Route) -> _Look:
        """The typical noise errs towards a closer look, so most passes need no run with noise."""
        is_due = self._passes % _PASSES_PER_NOISE == 0 or self._parts.has_router
        is_due = is_due or not all(evidence.knows_noise for evidence in self._evidence.values())
        return self._look(route, _ROUTINE_RUNS if is_due else 0)

    def _look(self, route: Route, num_noisy: int) -> _Look:
        num_rerouted = _CAREFUL_REROUTINGS if num_noisy > _ROUTINE_RUNS else 1
        noisy = [self._reference.roundings] * num_noisy
        measured = measure(self._reference, route, noisy, num_rerouted)
        return self._weighed(route, measured)

    def _weighed(self, route: Route, measured: Measured) -> _Look:
        evidence = self._evidence[tuple(station.name for station in measured.stations)]
        return _Look(route, measured, evidence.weigh(route.sample, measured))

    def _with_surer_noise(self, look: _Look) -> _Look:
        """Only the suspects run again, since every run holds all stations in memory."""
        route = look.route
        suspects = look.weighed.alone.any(dim=1)
        tensors = {name: x[suspects] for name, x in route.sample.tensors.items()}
        few = replace(route.sample, tensors=tensors)
        their_route = replace(route, sample=few, columns=route.columns[suspects])
        noisy = [self._reference.roundings] * _DECIDING_RUNS
        again = measure(self._reference, their_route, noisy, _DECIDING_REROUTINGS)
        assert look.measured.noise is not None
        assert again.noise is not None
        noise = look.measured.noise.index_put((suspects,), again.noise)
        is_tied = look.measured.is_tied.index_put((suspects,), again.is_tied)
        left = look.measured.unexplained.index_put((suspects,), again.unexplained)
        surer = replace(look.measured, noise=noise, is_tied=is_tied, unexplained=left)
        return self._weighed(route, surer)

    def _with_right_boundaries(self, look: _Look) -> _Look:
        for points in boundaries.doubtful(look.measured, look.weighed):
            route = replace(look.route, unshared=self.unshared | points)
            again = self._look(route, _CAREFUL_RUNS)
            if boundaries.are_right_together(again.measured, again.weighed, points):
                self.unshared = route.unshared
                return again
        return look

    def _failure(self, route: Route, lead: Lead) -> Failure:
        found = self._blame(route, lead)
        explanation = found.explanation
        if not coarseness.names_a_fault(explanation):
            with contextlib.suppress(ToyError):  # If a further run fails, the bug stands.
                if self._is_just_coarse(route, lead):
                    explanation = self._other_activation(route, lead) or _COARSER
        is_coarse = explanation == _COARSER
        station = lead.measured.stations[lead.worst]
        ratio = lead.weighed.ratio[lead.tokens, lead.worst]
        error = lead.measured.error[lead.tokens, lead.worst]
        size = (
            f"{len(ratio):,} of {len(route.sample):,} tokens are wrong: typically by "
            f"{error.nanmedian():.2%}, which is {ratio.nanmedian():.3g} times their noise."
        )
        if not lead.weighed.alone[:, lead.places].any():
            size += " No single token proves it; the latest ones together do."
        difference = (station.got - station.expected)[lead.tokens]
        finding = Finding(
            verdict=Verdict.PRECISION_LOSS if is_coarse else Verdict.BUG,
            causes=(explanation.cause,),
            max_abs_error=float(difference.abs().nan_to_num(torch.inf, torch.inf).max()),
            relative_error=float(error.nanmedian()),
            budget_ratio=float(ratio.nan_to_num(0.0, torch.inf).max()) / ROW_LIMIT,
            evidence=(explanation.evidence, size, *found.where),
            rows=len(route.sample),
            dtype=allowed_noise(self._reference.formats),
        )
        return Failure(found.part, finding, lead.tokens.nonzero().flatten().tolist())

    def _blame(self, route: Route, lead: Lead) -> Blame:
        """A fit takes many runs, and a fault that stays would ask for one in every pass."""
        station = lead.stations[0]
        made_in, found = self._blames.get(station.point, (0, None))
        if found is None or len(station.parts) == 1 or self._passes > made_in + _PASSES_PER_FIT:
            found = blame(self._reference, route, lead)
            self._blames[station.point] = (self._passes, found)
        return found

    def _is_just_coarse(self, route: Route, lead: Lead) -> bool:
        roundings = self._reference.roundings
        coarser = roundings.coarser()
        if coarser.of_ops == roundings.of_ops:
            return False
        ratio = lead.weighed.ratio[:, lead.worst]
        error = lead.measured.error[:, lead.worst]
        is_decode = route.sample.tensors[keys.IS_DECODE]
        in_phase = (is_decode == is_decode[lead.tokens][0]) & ~ratio.isnan()
        if not coarseness.is_widespread(ratio[in_phase], lead.tokens[in_phase]):
            return False
        wrong = lead.tokens & ~ratio.isnan()
        if not coarseness.is_large_enough(error[wrong], ratio[wrong]):
            return False
        # Noise cannot just be scaled, since a coarser router has more ties.
        coarse = measure(self._reference, route, [coarser] * _CAREFUL_RUNS, _CAREFUL_REROUTINGS)
        weighed = Evidence(coarser.of_ops).weigh(route.sample, coarse)
        ratios = weighed.ratio.where(~weighed.excused, torch.nan)[lead.tokens][:, lead.places]
        return not ratios.nanmedian() >= STILL_OFF and not (ratios > ROW_LIMIT).any()

    def _other_activation(self, route: Route, lead: Lead) -> Explanation | None:
        """Some activations differ by less than a coarser format would."""
        for name in activation.alternatives(self._reference.model):
            with activation.replaced(self._reference.model, name):
                error = measure(self._reference, route).error[lead.tokens, lead.worst]
            before = lead.measured.error[lead.tokens, lead.worst]
            if (error / before).nanmedian() < _LEFT_BY_A_CAUSE:
                return Explanation(activation.CAUSE, f"Cause: {activation.condition(name)}.")
        return None


def _logit_error(measured: Measured, ratio: Tensor) -> float | None:
    """`ratio` is NaN where a token was not judged."""
    for place, station in enumerate(measured.stations):
        is_judged = ~ratio[:, place].isnan()
        if station.point == AT_LOGITS and is_judged.any():
            difference = (station.got - station.expected)[is_judged]
            return float(difference.abs().nan_to_num(torch.inf, torch.inf).max())
    return None


def _has_dynamic_rope(reference: ReferenceModel) -> bool:
    """transformers then scales by the length so far, and vLLM once for the longest."""
    parameters = rope_parameters_of(reference.model.config.get_text_config())
    return parameters.get("rope_type") == "dynamic"


def _points(measured: Measured) -> Iterator[list[int]]:
    """The places of the stations at each point. Q, K and V share one."""
    stations = measured.stations

    def point_of(place: int) -> tuple[Point, bool]:
        return stations[place].point, stations[place].inner is None

    for _, places in itertools.groupby(range(len(stations)), point_of):
        yield list(places)


def _after_a_fault(look: _Look) -> Tensor:
    """`[tokens, stations]`. An error stays until the reference goes on from the device's tensor."""
    wrong = look.weighed.wrong
    is_hidden = torch.zeros_like(wrong)
    if not wrong.any():
        return is_hidden
    carried = torch.zeros(len(wrong), dtype=torch.bool)
    for places in _points(look.measured):
        station = look.measured.stations[places[0]]
        is_hidden[:, places] = carried[:, None]
        if station.is_followed:
            carried = torch.zeros_like(carried)
        elif len(station.parts) > 1:
            carried = carried | wrong[:, places].any(dim=1)
    return is_hidden


def _leads(look: _Look, is_hidden: Tensor) -> Iterator[Lead]:
    wrong = look.weighed.wrong & ~is_hidden
    for places in _points(look.measured) if wrong.any() else ():
        tokens = wrong[:, places].any(dim=1)
        if tokens.any():
            yield Lead(look.measured, look.weighed, places, tokens)


def _by_part(measured: Measured, ratio: Tensor) -> dict[PartId, Check]:
    worst = (ratio.nan_to_num(0.0, torch.inf).amax(dim=0) / ROW_LIMIT).tolist()
    rows = (~ratio.isnan()).sum(dim=0).tolist()
    checks: dict[PartId, Check] = {}
    for station, check in zip(measured.stations, map(Check, worst, rows), strict=True):
        for part in station.parts if check.rows else ():
            earlier = checks.get(part, check)
            checks[part] = Check(max(earlier.ratio, check.ratio), max(earlier.rows, check.rows))
    return checks
