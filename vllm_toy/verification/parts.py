"""Part by part: a guided pass over all requests, and a second look at whatever stands out."""

import functools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.finding import JUST_ROUNDING, Diagnosis, Explanation, Verdict
from vllm_toy.oracle.modules import findings
from vllm_toy.oracle.modules.batch import Subject
from vllm_toy.oracle.modules.case import PartSpec
from vllm_toy.oracle.modules.examination import Examination, Examined
from vllm_toy.oracle.modules.replay import Trial
from vllm_toy.oracle.modules.row_errors import (
    Rows,
    Suspects,
    find_suspects,
    gain_is_shared,
    has_gain,
)
from vllm_toy.oracle.op import Case
from vllm_toy.reference.layout import EngineModules, Point, parent_of
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.module_map import match_modules
from vllm_toy.reference.noise import allowed_noise
from vllm_toy.reference.run import Run
from vllm_toy.results.report import PartResult
from vllm_toy.trace.recording import Recording
from vllm_toy.verification.cases import case_of, save_case
from vllm_toy.verification.guide import Origin, TapeGuide
from vllm_toy.verification.ledger import Entry, Ledger

_EXPLAINED_PARTS = 3  # Later ones get only the causes that cost no run, and no saved case.
_ENOUGH_ROWS = 64
_LONG_REQUEST = 512


class Recorded(NamedTuple):
    subject: Subject
    origins: Sequence[Origin]


class GuidedPass:
    """`whole` names layers whose insides are not compared."""

    def __init__(
        self,
        reference: ReferenceModel,
        tapes: Sequence[Recording],
        requests: Sequence[Recorded],
        whole: Collection[str] = (),
    ) -> None:
        self.reference = reference
        self.ledger = Ledger(reference.roundings.of_ops)
        index = tapes[0].index
        engine = EngineModules(index.decoder, list(index.stacks), index.norms, list(index.pieces))
        matches = match_modules(reference, engine)
        matches = {ours: x for ours, x in matches.items() if parent_of(ours) not in whole}
        self.subjects = {request.subject.number: request.subject for request in requests}
        self.guides = {
            request.subject.number: TapeGuide(reference, tapes, matches, request.origins)
            for request in requests
        }

    def runs(self) -> Iterator[Run]:
        for number, subject in self.subjects.items():
            note = functools.partial(self.ledger.note, number)
            yield from Trial(self.reference, subject, self.guides[number], note).runs()


class _Lead(NamedTuple):
    """Rows of one part that stand out, at one point."""

    point: Point
    rows: Rows
    suspects: Suspects


class _Settled(NamedTuple):
    lead: _Lead
    examined: Examined
    case: Case[PartSpec]


class PartJudge:
    def __init__(self, guided: GuidedPass, names: Sequence[str], save: Path | None) -> None:
        """`names` are the requests', by their numbers."""
        self._guided = guided
        self._reference = guided.reference
        self._rounding = guided.reference.roundings.of_ops
        self._names = names
        self._save = save
        self._num_bugs = 0
        self.num_excused = 0  # Rows that another routing within rounding explains.

    def judge(self, entry: Entry) -> PartResult:
        """Call it in the order of the forward pass."""
        part = entry.part
        dtype = allowed_noise(self._reference.formats)
        leads = []
        kept = []
        for point, rows in entry.by_point().items():
            suspects = find_suspects(rows, self._rounding)
            self.num_excused += int(suspects.excused.sum())
            kept.append(rows[~suspects.excused])
            if suspects.wrong.any():
                leads.append(_Lead(point, rows, suspects))
        all_rows = Rows.joined(kept or [entry.rows()])
        settled = self._settle(entry, leads)
        if settled is None:
            finding = findings.finding_of(all_rows, JUST_ROUNDING, dtype)
            return PartResult(part.name, part.kind, finding, part.layer)

        rows = settled.lead.rows
        wrong = settled.lead.suspects.wrong
        diagnosis = settled.examined.diagnosis
        where = findings.where(rows, wrong, self._names)
        failed = rows[wrong]
        case, unsaved = self._saved(settled)
        return PartResult(
            name=part.name,
            kind=part.kind,
            finding=findings.finding_of(all_rows, diagnosis, dtype, [*where, *unsaved]),
            layer=part.layer,
            ranks=settled.examined.ranks or tuple(failed.rank.unique().tolist()),
            phases=findings.phases_of(failed),
            requests=tuple(self._names[number] for number in failed.request.unique().tolist()),
            case=case,
        )

    def _settle(self, entry: Entry, leads: Sequence[_Lead]) -> _Settled | None:
        """The first bug among the leads, or failing that the first loss of precision."""
        found: _Settled | None = None
        for lead in leads:
            settled = self._follow(entry, lead)
            if settled is not None and settled.examined.diagnosis.verdict == Verdict.BUG:
                self._num_bugs += 1
                return settled
            found = found or settled
        return found

    def _follow(self, entry: Entry, lead: _Lead) -> _Settled | None:
        guided = self._guided
        together = _together_across_requests(lead)
        settled: _Settled | None = None
        looks = []
        for group in _by_strength(lead):
            rows = lead.rows[group]
            number = int(rows.request[0])
            subject = guided.subjects[number]
            met = guided.ledger.met[number]
            guide = guided.guides[number]
            case = case_of(self._reference, subject, guide, met, entry.part, lead.point, rows)
            examination = Examination(self._reference, case.tensors, case.spec)
            explains = self._num_bugs < _EXPLAINED_PARTS
            examined = examination.run(explains, suspected=lead.rows.position[group & together])
            if examined.diagnosis.verdict == Verdict.BUG:
                return _Settled(lead, examined, case)
            looks.append(examined.rows)
            # One case is kept at a time, since each holds a request's activations.
            if settled is None or settled.examined.diagnosis.verdict != Verdict.PRECISION_LOSS:
                settled = _Settled(lead, examined, case)
        assert settled is not None
        gain = self._shared_gain(Rows.joined(looks), lead.rows[together])
        if gain is not None:
            no_rows = torch.zeros_like(settled.examined.wrong)
            return settled._replace(examined=Examined(gain, settled.examined.rows, no_rows))
        return settled if settled.examined.diagnosis.verdict == Verdict.PRECISION_LOSS else None

    def _shared_gain(self, second_looks: Rows, suspects: Rows) -> Diagnosis | None:
        """A gain that is too small to show in any one request, and that several have."""
        for phase in suspects.phases():
            rows = suspects[phase]
            floors = second_looks.gain_floor[torch.isin(second_looks.is_decode, rows.is_decode)]
            gain = rows.gain.median()
            is_clear = has_gain(rows, self._rounding) and gain.abs() > floors.median()
            if is_clear and gain_is_shared(rows):
                evidence = f"Its output is {1 + gain:.4g} times the right one."
                return Diagnosis(Verdict.BUG, [Explanation("gain", evidence)])
        return None

    def _saved(self, settled: _Settled) -> tuple[str | None, list[str]]:
        """The case's file if one was written, and sentences for the evidence."""
        is_bug = settled.examined.diagnosis.verdict == Verdict.BUG
        if self._save is None or not is_bug or self._num_bugs > _EXPLAINED_PARTS:
            return None, []
        if not settled.examined.wrong.any():  # It shows only across requests, so no case does.
            return None, []
        try:
            return str(save_case(settled.case, self._save)), []
        except OSError as error:
            return None, [f"Its case could not be saved: {error.strerror or error}."]


def _together_across_requests(lead: _Lead) -> Tensor:
    """The suspects in phases where several requests have some. One request has its own look."""
    mask = torch.zeros_like(lead.suspects.together)
    for phase in lead.rows.phases():
        suspects = phase & lead.suspects.together
        if len(lead.rows.request[suspects].unique()) > 1:
            mask |= suspects
    return mask


def _by_strength(lead: _Lead) -> list[Tensor]:
    """Masks over the rows: one for each request and rank with a suspect, clearest first."""
    rows = lead.rows
    wrong = lead.suspects.wrong
    weight = wrong * (1 + rows.ratio().clamp(min=1, max=1e6).log())

    def strength(group: Tensor) -> float:
        # More rows than these add only time.
        clearest = weight[group].sort(descending=True).values[:_ENOUGH_ROWS]
        return float(clearest.sum()) / (1 + int(group.sum()) / _LONG_REQUEST)

    places = torch.stack([rows.request, rows.rank], dim=1)[wrong].unique(dim=0)
    groups = [(rows.request == request) & (rows.rank == rank) for request, rank in places]
    return sorted(groups, key=strength, reverse=True)
