"""Judges a recording part by part: one replay of all requests, and a second look at suspects."""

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
from vllm_toy.oracle.modules.case import PartSpec
from vllm_toy.oracle.modules.examination import Examination, Examined
from vllm_toy.oracle.modules.judge import PARTS, Suspects, find_suspects, gain_is_shared, has_gain
from vllm_toy.oracle.modules.replay import NOISY_RUNS, Comparison, Replay
from vllm_toy.oracle.modules.row_errors import RowErrors, measure, median
from vllm_toy.oracle.op import Case
from vllm_toy.reference.layout import EngineModules, PartId, PartKind, Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.run import Run
from vllm_toy.results.report import PartResult
from vllm_toy.trace.recording import Recording
from vllm_toy.verification.cases import case_of, save_case
from vllm_toy.verification.recorded import RecordedActivations, TokenSource

_EXPLAINED_PARTS = 3  # Later ones get only the causes that cost no run, and no saved case.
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
    """Replays the recorded requests from the engine's tensors. It keeps a few numbers per row."""

    def __init__(
        self,
        reference: ReferenceModel,
        recordings: Sequence[Recording],
        requests: Mapping[Batch, Sequence[TokenSource]],
        unshared: Collection[Point] = (),
    ) -> None:
        index = recordings[0].index
        engine = EngineModules(index.decoder, list(index.stacks), index.norms, index.modules)
        modules = reference.modules.paired_with(engine)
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
        self._collected: dict[str, _Collected] = {}  # By name, in the order in which parts ended.
        self._covered: dict[Point, tuple[PartId, ...]] = {}

    def runs(self) -> dict[int, list[Run]]:
        """Return the forward passes to make, by request."""
        noisy = [self.reference.roundings] * NOISY_RUNS
        return {
            number: Replay(
                self.reference,
                batch,
                self.activations[number],
                noisy,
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
        rounding = self.reference.roundings.of_ops
        by_part = {}
        for collected in self._collected.values():
            joined = {point: RowErrors.joined(x) for point, x in collected.pieces.items()}
            by_part[collected.part] = [
                PointErrors(point, errors, find_suspects(errors, PARTS, rounding))
                for point, errors in joined.items()
                if len(errors)
            ]
        return by_part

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

    def __init__(self, forced: TeacherForcedPass, names: Sequence[str], save: Path | None) -> None:
        """Judge the parts of a finished pass. `names` are the requests', by their numbers."""
        self._forced = forced
        self._reference = forced.reference
        self._names = names
        self._save = save
        self._num_bugs = 0

    def judge(self, part: PartId, points: Sequence[PointErrors]) -> PartResult:
        if not points:
            return PartResult(
                part.name, part.kind, findings.no_rows(self._reference.formats), part.layer
            )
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
            phases=findings.phases_of(failed),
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
        forced = self._forced
        together = _together_across_requests(at)
        settled: _Settled | None = None
        looks = []
        for group in _by_strength(at):
            errors = at.errors[group]
            number = int(errors.request[0])
            recorded = forced.batches[number], forced.activations[number], forced.compared[number]
            case = case_of(self._reference, *recorded, part, at.point, errors)
            examination = Examination(self._reference, case.tensors, case.spec)
            explains = self._num_bugs < _EXPLAINED_PARTS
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
        if self._save is None or not is_bug or self._num_bugs > _EXPLAINED_PARTS:
            return None, []
        if not settled.examined.wrong.any():  # It shows only across requests, so no case does.
            return None, []
        try:
            return str(save_case(settled.case, self._save)), []
        except OSError as error:
            return None, [f"Its case could not be saved: {error.strerror or error}."]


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

    places = torch.stack([rows.request, rows.rank], dim=1)[wrong].unique(dim=0)
    groups = [(rows.request == request) & (rows.rank == rank) for request, rank in places]
    return sorted(groups, key=strength, reverse=True)
