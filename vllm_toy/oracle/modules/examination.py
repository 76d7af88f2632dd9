"""A second look at one part on one request: with more noisy runs, and then a diagnosis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import JUST_ROUNDING, Diagnosis, Explanation, Finding, Verdict
from vllm_toy.oracle.modules import findings
from vllm_toy.oracle.modules import precision as coarseness
from vllm_toy.oracle.modules.case import CaseGuide, PartSpec, subject_in
from vllm_toy.oracle.modules.diagnosis.explain import explain
from vllm_toy.oracle.modules.diagnosis.target import Failure
from vllm_toy.oracle.modules.replay import Meeting, Trial
from vllm_toy.oracle.modules.row_errors import (
    PHASE_LIMIT,
    STILL_OFF,
    Rows,
    find_suspects,
    is_pure_gain,
)
from vllm_toy.reference.layout import PartKind, Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import BFLOAT16, EXACT, Roundings, allowed_noise

_TIGHT_RUNS = 8
_COARSE_RUNS = 3
_REROUTED_RUNS = 6
_WITH_SOFTMAX_OR_STATE = (PartKind.ATTENTION, PartKind.MLA, PartKind.LINEAR_ATTENTION)
_WITH_ROPE = (PartKind.ATTENTION, PartKind.MLA, PartKind.LAYER)
# The products with RoPE's table round along with it. In all, these multiples of what it does alone:
_ERROR_OF_ROPE = 2.0
_GAIN_OF_ROPE = 4.0
_COARSE = Explanation(
    "coarser_dtype", "Its error is that of a kernel that keeps everything, logits too, in bfloat16."
)
_SLIGHTLY_COARSE = Explanation(
    "coarser_dtype", "Its error is a little over what rounding explains, in most rows."
)


class Examined(NamedTuple):
    diagnosis: Diagnosis
    rows: Rows
    wrong: Tensor  # A mask over `rows`: those that this request alone shows to be wrong.
    ranks: tuple[int, ...] = ()  # If the fault lies in the shares of only these.


@dataclass(frozen=True)
class Examination:
    reference: ReferenceModel
    tensors: Mapping[str, Tensor]
    spec: PartSpec

    def finding(self, examined: Examined) -> Finding:
        rows = examined.rows
        where = findings.where(rows, examined.wrong) if examined.wrong.any() else []
        evidence = [f"The part is {self.spec.part}, as rank {self.spec.rank} held it.", *where]
        if len(rows):
            excused = find_suspects(rows, self.reference.roundings.of_ops).excused
            evidence += findings.excuses(int(excused.sum()))
            rows = rows[~excused] if not excused.all() else rows
        noise = allowed_noise(self.spec.formats)
        return findings.finding_of(rows, examined.diagnosis, noise, evidence)

    def run(self, explains: bool = True, suspected: Tensor | None = None) -> Examined:
        """Without `explains`, a plain bug gets only the causes that cost no further run.

        `suspected` are positions that are too far off together with other requests' rows.
        """
        tight = self.reference.roundings
        meeting = self._meet([tight] * _TIGHT_RUNS)
        rows = meeting.rows(0, tight.of_ops)
        if not len(rows):
            return Examined(Diagnosis(Verdict.UNCHECKED), rows, rows.is_tied)
        rows = self._with_rounded_rope(rows)
        proven = find_suspects(rows, tight.of_ops).wrong
        wrong = proven
        if not wrong.any() and suspected is not None and len(suspected):
            group = torch.isin(rows.position, suspected)
            wrong = group & (rows.ratio()[group].median() > STILL_OFF)
        if not wrong.any():
            return Examined(JUST_ROUNDING, rows, wrong)

        coarse = self._coarse(rows, wrong, is_slight=not proven.any())
        may_rerun = explains or coarse is not None
        failure = Failure(self.reference, self.spec, self.tensors, meeting, rows, wrong, may_rerun)
        explained = explain(failure)
        if coarse is not None and not coarseness.names_a_fault(explained.explanations[0]):
            return Examined(Diagnosis(Verdict.PRECISION_LOSS, [coarse]), rows, proven)
        diagnosis = Diagnosis(Verdict.BUG, explained.explanations)
        return Examined(diagnosis, rows, proven, explained.ranks)

    def _meet(self, noisy: Sequence[Roundings], num_rerouted: int = _REROUTED_RUNS) -> Meeting:
        subject = subject_in(self.tensors, self.spec)
        guide = CaseGuide(self.tensors, self.spec)
        point = Point.parse(self.spec.point)
        skipped = self.reference.layers_besides(self.spec.layers)
        meetings: list[Meeting] = []

        def keep(meeting: Meeting) -> None:
            if meeting.point == point:
                meetings.append(meeting)

        trial = Trial(self.reference, subject, guide, keep, noisy, skipped, point, num_rerouted)
        self.reference.run(trial.runs())
        if not meetings:
            raise InputError(f"the checkpoint's model has no part {self.spec.part}")
        return meetings[0]

    def _with_rounded_rope(self, rows: Rows) -> Rows:
        """Allow for RoPE's table in 16 bits, whose errors do not average out as noise does.

        A slow channel's cosine rounds the same way over hundreds of positions. Trained models keep
        their largest values there, so the weight of a sink shifts in every row, like a gain.
        """
        dtype = getattr(torch, self.spec.formats.dtype)
        if self.spec.kind not in _WITH_ROPE or dtype == torch.float32:
            return rows
        moved = self._meet([replace(EXACT, tables=dtype)], num_rerouted=0).rows(0, 0.0)
        return replace(
            rows,
            noise=rows.noise.maximum(_ERROR_OF_ROPE * moved.noise),
            gain_floor=rows.gain_floor.maximum(_GAIN_OF_ROPE * moved.gain_noise),
        )

    def _coarse(self, rows: Rows, wrong: Tensor, is_slight: bool) -> Explanation | None:
        """The coarser arithmetic that gives errors of this size and shape, if there is one."""
        tight = self.reference.roundings
        coarse = tight.coarser()
        if coarse == tight or is_pure_gain(rows[wrong], tight.of_ops):
            return None
        in_phase = rows.is_decode == rows.is_decode[wrong][0]
        if not coarseness.is_widespread(rows.ratio()[in_phase], wrong[in_phase]):
            return None
        if is_slight:
            # The order of a long sum shows in float32, and rounded logits do in attention.
            if tight.of_ops == BFLOAT16 and self.spec.kind not in _WITH_SOFTMAX_OR_STATE:
                return None
        elif not coarseness.is_large_enough((rows.error / rows.size)[wrong], rows.ratio()[wrong]):
            return None
        widened = self._meet([coarse] * _COARSE_RUNS).rows(0, coarse.of_ops)
        if find_suspects(widened, coarse.of_ops).wrong.any():
            return None
        if is_slight:
            return _SLIGHTLY_COARSE if widened.ratio()[wrong].median() <= PHASE_LIMIT else None
        return _COARSE
