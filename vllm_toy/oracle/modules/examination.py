"""A second look at one part on one request: with more noisy runs, and then a diagnosis.

`verify` examines each suspect part, and `vllm-toy check` a saved one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import JUST_ROUNDING, Diagnosis, Explanation, Finding, Verdict
from vllm_toy.oracle.modules import findings, precision
from vllm_toy.oracle.modules.case import PartSpec, replay_of
from vllm_toy.oracle.modules.diagnosis.explain import explain
from vllm_toy.oracle.modules.diagnosis.target import FailingPart
from vllm_toy.oracle.modules.judge import PARTS, STILL_OFF, find_suspects
from vllm_toy.oracle.modules.replay import NOISY_RUNS, Comparison
from vllm_toy.oracle.modules.row_errors import RowErrors, measure, median
from vllm_toy.reference.layout import PartKind
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import BFLOAT16, EXACT, Roundings

_TIGHT_RUNS = 8
_REROUTED_RUNS = 6
_WITH_SOFTMAX_OR_STATE = (PartKind.ATTENTION, PartKind.MLA, PartKind.LINEAR_ATTENTION)
_WITH_ROPE = (PartKind.ATTENTION, PartKind.MLA, PartKind.LAYER)
# The products with RoPE's table round along with it. In all, these multiples of what it does alone:
_ERROR_OF_ROPE = 2.0
_GAIN_OF_ROPE = 4.0


class Examined(NamedTuple):
    diagnosis: Diagnosis
    errors: RowErrors
    wrong: Tensor  # A mask of the rows that this request alone shows to be wrong.
    ranks: tuple[int, ...] = ()  # If the fault lies in the shares of only these.


@dataclass(frozen=True)
class Examination:
    reference: ReferenceModel
    tensors: Mapping[str, Tensor]
    spec: PartSpec

    def run(self, explains: bool = True, suspected: Tensor | None = None) -> Examined:
        """Replay the case, judge its rows, and diagnose those that are wrong.

        Without `explains`, a plain bug gets only the causes that cost no further run.
        `suspected` are positions that are too far off together with other requests' rows.
        """
        tight = self.reference.roundings
        comparison = self._replayed([tight] * _TIGHT_RUNS)
        errors = _errors_of(comparison, tight)
        if not len(errors):
            return Examined(Diagnosis(Verdict.UNCHECKED), errors, errors.is_tied)
        errors = self._with_rounded_rope(errors)

        proven = find_suspects(errors, PARTS, tight.of_ops).wrong
        wrong = proven
        if not wrong.any() and suspected is not None:
            group = torch.isin(errors.position, suspected)
            wrong = group & (median(errors.ratio(), group) > STILL_OFF)
        if not wrong.any():
            return Examined(JUST_ROUNDING, errors, wrong)

        coarse = self._coarse(errors, wrong, is_slight=not proven.any())
        may_rerun = explains or coarse is not None
        explained = explain(
            FailingPart(
                self.reference, self.spec, self.tensors, comparison, errors, wrong, may_rerun
            )
        )
        if coarse is not None and not precision.names_a_fault(explained.explanations[0]):
            return Examined(Diagnosis(Verdict.PRECISION_LOSS, [coarse]), errors, proven)
        diagnosis = Diagnosis(Verdict.BUG, explained.explanations)
        return Examined(diagnosis, errors, proven, explained.ranks)

    def finding(self, examined: Examined) -> Finding:
        errors = examined.errors
        where = findings.where(errors, examined.wrong) if examined.wrong.any() else []
        evidence = [f"The part is {self.spec.part}, as rank {self.spec.rank} held it.", *where]
        if len(errors):
            excused = find_suspects(errors, PARTS, self.reference.roundings.of_ops).excused
            evidence += findings.excuses(int(excused.sum()))
            errors = errors[~excused] if not excused.all() else errors
        return findings.finding_of(errors, examined.diagnosis, PARTS, self.spec.formats, evidence)

    def _replayed(
        self, noisy: Sequence[Roundings], num_rerouted: int = _REROUTED_RUNS
    ) -> Comparison:
        replay = replay_of(self.reference, self.tensors, self.spec, noisy, num_rerouted).run()
        if not replay.comparisons or replay.comparisons[-1].point != replay.last:
            raise InputError(f"the checkpoint's model has no part {self.spec.part}")
        return replay.comparisons[-1]

    def _with_rounded_rope(self, errors: RowErrors) -> RowErrors:
        """Allow for RoPE's table in 16 bits, whose errors do not average out as noise does.

        A slow channel's cosine rounds the same way over hundreds of positions. Trained models keep
        their largest values there, so the weight of a sink shifts in every row, like a gain.
        """
        dtype = getattr(torch, self.spec.formats.dtype)
        if self.spec.kind not in _WITH_ROPE or dtype == torch.float32:
            return errors
        moved = _errors_of(self._replayed([replace(EXACT, tables=dtype)], num_rerouted=0), EXACT)
        return replace(
            errors,
            noise=errors.noise.maximum(_ERROR_OF_ROPE * moved.noise),
            gain_floor=errors.gain_floor.maximum(_GAIN_OF_ROPE * moved.gain_noise),
        )

    def _coarse(self, errors: RowErrors, wrong: Tensor, is_slight: bool) -> Explanation | None:
        """Return the coarser arithmetic that gives errors of this size and shape, if any does."""
        tight = self.reference.roundings
        # The order of a long sum shows in float32, and rounded logits do in attention.
        if is_slight and tight.of_ops == BFLOAT16 and self.spec.kind not in _WITH_SOFTMAX_OR_STATE:
            return None

        def measure_with(coarse: Roundings) -> RowErrors:
            return _errors_of(self._replayed([coarse] * NOISY_RUNS), coarse)

        max_median = PARTS.large_median if is_slight else math.inf
        if not precision.is_just_coarse(errors, wrong, tight, PARTS, measure_with, max_median):
            return None
        return precision.SLIGHTLY_COARSER if is_slight else precision.COARSER


def _errors_of(comparison: Comparison, roundings: Roundings) -> RowErrors:
    (errors,) = measure(comparison, roundings)
    return errors.judged()
