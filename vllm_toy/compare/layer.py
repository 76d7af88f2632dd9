"""Judges whether one layer's two sides differ by more than their precisions explain."""

import enum
from dataclasses import dataclass

from vllm_toy.compare import limits
from vllm_toy.compare.measure import INPUTS, Measurement
from vllm_toy.compare.sides import OwnFailure, Place
from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.registry import OPS


class Origin(enum.StrEnum):
    """Where in a layer the two sides part."""

    INPUTS = "inputs"
    ATTENTION = "attention"


@dataclass(frozen=True)
class LayerDiff:
    name: str
    place: Place
    measured: Measurement
    input_limit: float
    own_failures: list[OwnFailure]
    runs: tuple[str, str]  # The launch of each side that was measured.

    @property
    def output_limit(self) -> float:
        measured = self.measured
        return measured.growth * (measured.inputs + measured.roundoff)

    @property
    def difference(self) -> float:
        """The larger of that in the inputs and that in the outputs."""
        return max(self.measured.inputs, self.measured.output)

    @property
    def differing_inputs(self) -> list[str]:
        return [name for name in INPUTS if self.measured.differences[name] > self.input_limit]

    @property
    def output_differs(self) -> bool:
        return self.measured.output > self.output_limit

    @property
    def excess(self) -> float:
        """The larger of the differences over their limits."""
        measured = self.measured
        return max(measured.inputs / self.input_limit, measured.output / self.output_limit)

    def failures_with(self, verdict: Verdict) -> list[OwnFailure]:
        return [each for each in self.own_failures if each.record.finding.verdict == verdict]

    @property
    def origin(self) -> Origin | None:
        bugs = self.failures_with(Verdict.BUG)
        output_has_bug = any(OPS[bug.record.stage].is_layer_output for bug in bugs)
        if self.differing_inputs or (bugs and not output_has_bug):
            return Origin.INPUTS
        if output_has_bug or self.output_differs:
            return Origin.ATTENTION
        return None

    @property
    def verdict(self) -> Verdict:
        if self.origin is None:
            return Verdict.ROUNDING
        if self.failures_with(Verdict.BUG) or not self._is_explained_by_lost_precision():
            return Verdict.BUG
        return Verdict.PRECISION_LOSS

    def _is_explained_by_lost_precision(self) -> bool:
        """A coarse op explains a difference in what it computes, of the size that it measured."""
        ceilings = dict.fromkeys(INPUTS, self.input_limit) | {"output": self.output_limit}
        is_quantised = False
        for failure in self.failures_with(Verdict.PRECISION_LOSS):
            finding = failure.record.finding
            is_output = OPS[failure.record.stage].is_layer_output
            for name in ("output",) if is_output else ("query", "key"):
                ceilings[name] += limits.lost_precision(finding.relative_error)
            is_quantised |= "kv_quantised" in finding.causes
        if is_quantised:
            ceilings |= {name: max(ceilings[name], limits.FLOAT8_ROUNDOFF) for name in INPUTS}
        return all(self.measured.differences[name] <= most for name, most in ceilings.items())
