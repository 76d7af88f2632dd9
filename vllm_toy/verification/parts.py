"""Judges a recording part by part: one replay of whole requests, and closer looks at suspects."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.finding import JUST_ROUNDING, Diagnosis, Explanation, Verdict
from vllm_toy.oracle.modules import findings
from vllm_toy.oracle.modules.batch import Batch
from vllm_toy.oracle.modules.boundaries import PointSummary
from vllm_toy.oracle.modules.case import PartSpec, held_in, join_judged_rows, judged_in, replay_of
from vllm_toy.oracle.modules.examination import Examination, Examined
from vllm_toy.oracle.modules.judge import PARTS, Suspects, find_suspects, gain_is_shared, has_gain
from vllm_toy.oracle.modules.replay import NOISY_RUNS, Comparison, Replay
from vllm_toy.oracle.modules.row_errors import RowErrors, measure, median
from vllm_toy.oracle.op import Case
from vllm_toy.reference.layout import PartId, PartKind, Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.run import Run
from vllm_toy.results.report import PartResult
from vllm_toy.trace.recording import Recording
from vllm_toy.verification.batches import probes_among
from vllm_toy.verification.cases import case_of, save_case
from vllm_toy.verification.recorded import RecordedActivations, TokenSource, engine_modules

_BY_ROW = (PartKind.NORM, PartKind.MLP, PartKind.EXPERTS)
EXPLAINED_PARTS = 3  # Later ones get only the causes that cost no run, and no saved case.
_ENOUGH_ROWS = 64
_LONG_REQUEST = 512


class PointErrors(NamedTuple):
    """The judged rows of all requests and ranks, at one point of one part."""

    point: Point
    errors: RowErrors
    suspects: Suspects


@dataclass
class _Collected:
    part: PartId
    pieces: dict[Point, list[RowErrors]] = field(default_factory=dict)


class TeacherForcedPass:
    """Replays the recorded requests from the engine's tensors. It keeps a few numbers per row.

    Only a few probes get a noisy run, and every row is screened with their typical noise.
    """

    def __init__(
        self,
        reference: ReferenceModel,
        recordings: Sequence[Recording],
        requests: Mapping[Batch, Sequence[TokenSource]],
        unshared: Collection[Point] = (),
    ) -> None:
        modules = reference.modules.paired_with(engine_modules(recordings[0].index))
        rounding = reference.roundings.of_ops
        self.reference = reference
        self.batches = {batch.number: batch for batch in requests}
        self.activations = {
            batch.number: RecordedActivations(modules, rounding, recordings, sources)
            for batch, sources in requests.items()
        }
        self.compared: dict[int, list[Point]] = {}  # By request: the points that both sides had.
        self.num_unjudged = 0  # Rows in which the reference itself is not finite.
        self._unshared = unshared
        self._probes = probes_among(list(requests))
        self._collected: dict[str, _Collected] = {}  # By name, in the order in which parts ended.
        self._covered: dict[Point, tuple[PartId, ...]] = {}

    def runs(self) -> dict[int, list[Run]]:
        """Return the forward passes to make, by request."""
        return {
            number: Replay(
                self.reference,
                batch,
                self.activations[number],
                noisy=[self.reference.roundings] * (number in self._probes),
                num_rerouted=0,
                unshared=self._unshared,
                on_comparison=functools.partial(self._note, number),
            ).runs()
            for number, batch in self.batches.items()
        }

    def _note(self, request: int, comparison: Comparison) -> None:
        point = comparison.point
        self.compared.setdefault(request, []).append(point)
        self._covered[point] = comparison.parts
        self.num_unjudged += int((~comparison.size.isfinite()).sum())
        by_rank = measure(comparison, self.reference.roundings, request)
        for part, rows in comparison.charges:
            collected = self._collected.pop(part.name, None) or _Collected(part)
            self._collected[part.name] = collected
            if part.kind == PartKind.LAYER:  # It is more than the glue at the layer's input.
                collected.part = part
            pieces = collected.pieces.setdefault(point, [])
            pieces += [(errors if rows is None else errors[rows]).judged() for errors in by_rank]

    @property
    def has_compared(self) -> bool:
        return bool(self._collected)

    @functools.cached_property
    def by_part(self) -> dict[PartId, list[PointErrors]]:
        """Each part's errors and suspects, in the order of the forward pass, after the runs."""
        by_part = {}
        for collected in self._collected.values():
            joined = {point: RowErrors.joined(x) for point, x in collected.pieces.items()}
            collected.pieces.clear()
            by_part[collected.part] = [self._screened(*x) for x in joined.items() if len(x[1])]
        return by_part

    def _screened(self, point: Point, errors: RowErrors) -> PointErrors:
        probed = errors[torch.isin(errors.request, torch.tensor(list(self._probes)))]
        errors = errors.with_noise_of(probed, point != self.reference.output_point)
        return self._judged(point, errors)

    def _judged(self, point: Point, errors: RowErrors) -> PointErrors:
        suspects = find_suspects(errors, PARTS, self.reference.roundings.of_ops)
        return PointErrors(point, errors, suspects)

    def case_at(self, part: PartId, point: Point, errors: RowErrors) -> Case[PartSpec]:
        """Return the case that judges these rows, which are of one request and rank."""
        number = int(errors.request[0])
        recorded = self.batches[number], self.activations[number], self.compared[number]
        return case_of(self.reference, *recorded, part, point, errors)

    def with_own_noise(self, part: PartId, at: PointErrors) -> PointErrors:
        """Measure the noise and the routers' ties of the rows that the screen does not pass."""
        errors = at.errors
        wrong = at.suspects.wrong
        if not wrong.any():
            return at
        groups = _groups_with(errors, wrong)
        is_by_row = self._is_by_row(part, at.point)
        if is_by_row:
            groups = [group & wrong for group in groups]
        cases = [self.case_at(part, at.point, errors[group]) for group in groups]
        tensors = [case.tensors for case in cases]
        if is_by_row and all(len(held_in(x)) == 2 for x in tensors):
            # The masks stand in the order of the rows, so their union takes the joined rows.
            groups = [wrong]
            tensors = [join_judged_rows(tensors)]
        tight = self.reference.roundings
        replays = [
            replay_of(self.reference, x, case.spec, [tight] * NOISY_RUNS, num_rerouted=1)
            for x, case in zip(tensors, cases, strict=False)
        ]
        self.reference.run([run for replay in replays for run in replay.runs()])
        for group, replay, x in zip(groups, replays, tensors, strict=True):
            (again,) = measure(replay.comparisons[-1], tight)
            errors = errors.with_rows(group, again[judged_in(x)])
        return self._judged(at.point, errors)

    def _is_by_row(self, part: PartId, point: Point) -> bool:
        is_own_output = point == Point(part.name, is_output=True)
        return (
            is_own_output and part.kind in _BY_ROW and self.reference.modules.has_tokens(part.name)
        )

    @functools.cached_property
    def summaries(self) -> list[PointSummary]:
        return [
            PointSummary(
                point=at.point,
                parts=self._covered[at.point],
                is_forced=at.point != self.reference.output_point,
                is_wrong=bool(at.suspects.together.any()),
                relative_error=float(median(at.errors.relative_error())),
                ratio=float(median(at.errors.ratio())),
            )
            for points in self.by_part.values()
            for at in points
        ]


class _Settled(NamedTuple):
    at: PointErrors
    examined: Examined
    case: Case[PartSpec]


class PartJudge:
    """Gives the parts their verdicts, and must be asked in the order of the forward pass."""

    def __init__(
        self, forced: TeacherForcedPass, names: Sequence[str], save: Path | None, num_bugs: int = 0
    ) -> None:
        """Judge a finished pass, after `num_bugs` in earlier ones. `names` are by request."""
        self.num_excused = 0  # Rows that another routing explains.
        self._forced = forced
        self._reference = forced.reference
        self._names = names
        self._save = save
        self._num_bugs = num_bugs

    def judge(self, part: PartId, points: Sequence[PointErrors]) -> PartResult:
        if not points:
            return PartResult(
                part.name, part.kind, findings.no_rows(self._reference.formats), part.layer
            )
        points = [self._forced.with_own_noise(part, at) for at in points]
        self.num_excused += sum(int(at.suspects.excused.sum()) for at in points)
        all_errors = RowErrors.joined([at.errors[~at.suspects.excused] for at in points])
        finding_of = functools.partial(
            findings.finding_of, all_errors, thresholds=PARTS, formats=self._reference.formats
        )
        settled = self._settle(part, [at for at in points if at.suspects.wrong.any()])
        if settled is None:
            return PartResult(part.name, part.kind, finding_of(JUST_ROUNDING), part.layer)

        wrong = settled.at.suspects.wrong
        where = findings.where(settled.at.errors, wrong, self._names)
        failed = settled.at.errors[wrong]
        case, unsaved = self._saved(settled)
        return PartResult(
            name=part.name,
            kind=part.kind,
            finding=finding_of(settled.examined.diagnosis, more=[*where, *unsaved]),
            layer=part.layer,
            ranks=settled.examined.ranks or tuple(failed.rank.unique().tolist()),
            phases=findings.phases_of(failed.is_decode),
            requests=tuple(self._names[number] for number in failed.request.unique().tolist()),
            case=case,
        )

    def _settle(self, part: PartId, suspect: Sequence[PointErrors]) -> _Settled | None:
        """Return the first bug at the suspect points, or else the first loss of precision."""
        found: _Settled | None = None
        for at in suspect:
            settled = self._examine(part, at)
            if settled is not None and settled.examined.diagnosis.verdict == Verdict.BUG:
                self._num_bugs += 1
                return settled
            found = found or settled
        return found

    def _examine(self, part: PartId, at: PointErrors) -> _Settled | None:
        """Give each suspect request a second look, until one shows a bug."""
        together = _together_across_requests(at)
        settled: _Settled | None = None
        looks = []
        for group in _by_strength(at):
            case = self._forced.case_at(part, at.point, at.errors[group])
            examination = Examination(self._reference, case.tensors, case.spec)
            explains = self._num_bugs < EXPLAINED_PARTS
            examined = examination.run(explains, suspected=at.errors.position[group & together])
            if examined.diagnosis.verdict == Verdict.BUG:
                return _Settled(at, examined, case)
            looks.append(examined.errors)
            # One case is kept at a time, since each holds a request's activations.
            if settled is None or settled.examined.diagnosis.verdict != Verdict.PRECISION_LOSS:
                settled = _Settled(at, examined, case)
        assert settled is not None
        gain = self._shared_gain(RowErrors.joined(looks), at.errors[together])
        if gain is not None:
            no_rows = torch.zeros_like(settled.examined.wrong)
            return settled._replace(examined=Examined(gain, settled.examined.errors, no_rows))
        return settled if settled.examined.diagnosis.verdict == Verdict.PRECISION_LOSS else None

    def _shared_gain(self, second_looks: RowErrors, suspects: RowErrors) -> Diagnosis | None:
        """Find a gain that is too small to show in any one request, and that several have."""
        for phase in suspects.phases():
            errors = suspects[phase]
            floors = second_looks.gain_floor[torch.isin(second_looks.is_decode, errors.is_decode)]
            gain = errors.gain.median()
            is_clear = has_gain(errors, self._reference.roundings.of_ops)
            if is_clear and gain.abs() > floors.median() and gain_is_shared(errors):
                evidence = f"Its output is {1 + gain:.4g} times the right one."
                return Diagnosis(Verdict.BUG, [Explanation("gain", evidence)])
        return None

    def _saved(self, settled: _Settled) -> tuple[str | None, list[str]]:
        """Save the case if it is worth it. Return its file, and sentences for the evidence."""
        is_bug = settled.examined.diagnosis.verdict == Verdict.BUG
        if self._save is None or not is_bug or self._num_bugs > EXPLAINED_PARTS:
            return None, []
        if not settled.examined.wrong.any():  # It shows only across requests, so no case does.
            return None, []
        return save_case(settled.case, settled.case.spec.part, self._save)


def _together_across_requests(at: PointErrors) -> Tensor:
    """Mask the suspects in phases where several requests have some. One has its own look."""
    mask = torch.zeros_like(at.suspects.together)
    for phase in at.errors.phases():
        suspects = phase & at.suspects.together
        if len(at.errors.request[suspects].unique()) > 1:
            mask |= suspects
    return mask


def _by_strength(at: PointErrors) -> list[Tensor]:
    """Return a mask for the rows of each request and rank that has a suspect, clearest first."""
    rows = at.errors
    wrong = at.suspects.wrong
    weight = wrong * (1 + rows.ratio().clamp(min=1, max=1e6).log())

    def strength(group: Tensor) -> float:
        # More rows than these add only time.
        clearest = weight[group].sort(descending=True).values[:_ENOUGH_ROWS]
        return float(clearest.sum()) / (1 + int(group.sum()) / _LONG_REQUEST)

    return sorted(_groups_with(rows, wrong), key=strength, reverse=True)


def _groups_with(rows: RowErrors, wrong: Tensor) -> list[Tensor]:
    """Return a mask for each request and rank that has a `wrong` row, in the order of the rows."""
    places = dict.fromkeys(
        zip(rows.request[wrong].tolist(), rows.rank[wrong].tolist(), strict=True)
    )
    return [(rows.request == request) & (rows.rank == rank) for request, rank in places]
