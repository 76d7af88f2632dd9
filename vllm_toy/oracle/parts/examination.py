"""A second look at one part on one request: with more noisy runs, and then a diagnosis."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import JUST_ROUNDING, Diagnosis, Explanation, Finding, Verdict
from vllm_toy.oracle.parts import findings
from vllm_toy.oracle.parts.diagnosis.explain import explain
from vllm_toy.oracle.parts.diagnosis.failure import Failure
from vllm_toy.oracle.parts.layout import Point
from vllm_toy.oracle.parts.reference import Reference
from vllm_toy.oracle.parts.rows import Rows, find_suspects, is_pure_gain
from vllm_toy.oracle.parts.spec import CaseGuide, PartSpec, subject_in
from vllm_toy.oracle.parts.trial import Meeting, Trial

_TIGHT_RUNS = 8
_COARSE_RUNS = 3
# Coarse rounding shows in most rows. An error in a few alone is a fault, however small.
_WIDESPREAD = 0.5
_COARSE = Explanation(
    "coarser_dtype", "Its error is that of a kernel that keeps everything, logits too, in bfloat16."
)


class Examined(NamedTuple):
    diagnosis: Diagnosis
    rows: Rows
    wrong: Tensor  # A mask over `rows`.
    ranks: tuple[int, ...] = ()  # If the fault lies in the shares of only these.


@dataclass(frozen=True)
class Examination:
    reference: Reference
    tensors: Mapping[str, Tensor]
    spec: PartSpec

    def finding(self, examined: Examined) -> Finding:
        where = findings.where(examined.rows, examined.wrong) if examined.wrong.any() else []
        evidence = [f"The part is {self.spec.part}, as rank {self.spec.rank} held it.", *where]
        dtype = self.spec.formats.dtype
        return findings.finding_of(examined.rows, examined.diagnosis, dtype, evidence)

    def run(self, explains: bool = True) -> Examined:
        """Without `explains`, only the causes that cost no further run are tried."""
        tight = self.reference.roundings
        coarse = tight.coarser()
        subject = subject_in(self.tensors, self.spec)
        guide = CaseGuide(self.tensors, self.spec)
        point = Point.parse(self.spec.point)
        skipped = self.reference.layers_besides(self.spec.layers)
        noisy = [tight] * _TIGHT_RUNS + [coarse] * _COARSE_RUNS
        meetings: list[Meeting] = []

        def keep(meeting: Meeting) -> None:
            if meeting.point == point:
                meetings.append(meeting)

        trial = Trial(self.reference, subject, guide, keep, noisy, skipped, point)
        self.reference.run(trial.runs())
        if not meetings:
            raise InputError(f"the checkpoint's model has no part {self.spec.part}")
        meeting = replace(meetings[0], deviations=meetings[0].deviations[:_TIGHT_RUNS])
        widened = replace(meetings[0], deviations=meetings[0].deviations[_TIGHT_RUNS:])

        rows = meeting.rows(0, tight.of_ops)
        if not len(rows):
            return Examined(Diagnosis(Verdict.UNCHECKED), rows, rows.is_tied)
        wrong = find_suspects(rows, tight.of_ops).wrong
        if not wrong.any():
            return Examined(JUST_ROUNDING, rows, wrong)
        fits_coarse = not find_suspects(widened.rows(0, coarse.of_ops), coarse.of_ops).wrong.any()
        if fits_coarse and self._may_be_coarse(rows, wrong):
            return Examined(Diagnosis(Verdict.PRECISION_LOSS, [_COARSE]), rows, wrong)
        failure = Failure(self.reference, self.spec, self.tensors, meeting, rows, wrong, explains)
        explained = explain(failure)
        diagnosis = Diagnosis(Verdict.BUG, explained.explanations)
        return Examined(diagnosis, rows, wrong, explained.ranks)

    def _may_be_coarse(self, rows: Rows, wrong: Tensor) -> bool:
        if is_pure_gain(rows[wrong], self.reference.roundings.of_ops):
            return False
        in_phase = rows.is_decode == rows.is_decode[wrong][0]
        return bool(wrong[in_phase].float().mean() > _WIDESPREAD)
