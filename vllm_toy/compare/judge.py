"""Judges whether two sides differ by more than their precisions explain, at a layer or a part."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_toy.compare.measure import INPUTS, Differences
from vllm_toy.compare.sides import OwnFailure, Site
from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.precision import drift_limit
from vllm_toy.results.skipped import Skipped
from vllm_toy.trace.parts import PARITY_LOGITS


@dataclass(frozen=True)
class DiffLimits:
    """How far a relative difference may grow. docs/method.md gives the formulas."""

    between_layers: float = 3.0  # Times the largest earlier difference.
    in_attention: float = 6.0  # Times the inputs' difference, unless a typical logit is larger.
    in_a_part: float = 2.0  # Times the limit on inputs, since a part's output is small beside them.
    # Times the error of a side's own `precision_loss`. That error is over all its rows and heads,
    # and a diff takes the worst head of a few rows.
    lost_precision: float = 4.0
    # E5M2's roundoff. With a quantised cache, Q, K and V may be kept as the kernel read them.
    float8_inputs: float = 2.0**-3


DIFF_LIMITS = DiffLimits()


@dataclass(frozen=True)
class SiteDiff:
    """The result at one attention layer or part."""

    site: Site
    verdict: Verdict
    own_failures: Sequence[OwnFailure]
    measured: Differences = field(default_factory=Differences)
    limits: dict[str, float] = field(default_factory=dict)  # By tensor.
    runs: tuple[str, ...] = ()  # For a layer, the launch of each side that was measured.
    skipped: Skipped | None = None  # Why it was not compared. Then nothing is measured.

    @property
    def exceeding(self) -> list[str]:
        """The tensors that differ by more than their limits."""
        return [name for name, limit in self.limits.items() if self.measured.sizes[name] > limit]

    @property
    def against_limits(self) -> dict[str, tuple[float, float]]:
        """The difference and the limit of the worst "input", if there is one, and the "output"."""
        inputs = (
            {} if self.site.is_part else {"input": (self.measured.inputs, self.limits["query"])}
        )
        return {**inputs, "output": (self.measured.output, self.limits["output"])}

    @property
    def excess(self) -> float:
        """The largest difference over its limit."""
        return max(self.measured.sizes[name] / limit for name, limit in self.limits.items())

    @property
    def origin(self) -> str | None:
        """Where in an attention layer the sides part: "inputs", "attention" or nowhere."""
        if self.verdict == Verdict.ROUNDING:
            return None
        buggy = {name for bug in self.failures_with(Verdict.BUG) for name in bug.tensors}
        inputs_differ = any(name in INPUTS for name in self.exceeding)
        return "inputs" if inputs_differ or (buggy and "output" not in buggy) else "attention"

    def failures_with(self, verdict: Verdict) -> list[OwnFailure]:
        return [each for each in self.own_failures if each.finding.verdict == verdict]


def judge(
    site: Site,
    measured: Differences,
    own_failures: Sequence[OwnFailure],
    depth: int,
    earlier: float,
    limits: DiffLimits,
) -> SiteDiff:
    """Judge one site. `earlier` is the largest difference in the `depth` layers before it."""
    allowed = _limits_at(site, measured, depth, earlier, limits)
    verdict = _verdict(measured.sizes, allowed, own_failures, limits)
    return SiteDiff(site, verdict, own_failures, measured, allowed)


def _limits_at(
    site: Site, measured: Differences, depth: int, earlier: float, limits: DiffLimits
) -> dict[str, float]:
    """The limit on each tensor of a site."""
    on_inputs = max(drift_limit(measured.roundoff, depth), limits.between_layers * earlier)
    if not site.is_part:
        # Attention's weights move by the inputs' difference times a typical logit.
        growth = max(limits.in_attention, measured.typical_logit)
        on_output = growth * (measured.inputs + measured.roundoff)
        return {**dict.fromkeys(INPUTS, on_inputs), "output": on_output}
    if site.name == PARITY_LOGITS:
        return {"output": on_inputs}
    # In a single row a part's terms may cancel, so few rows get more room.
    return {"output": limits.in_a_part * (1 + measured.rows**-0.5) * on_inputs}


def _verdict(
    sizes: dict[str, float],
    allowed: dict[str, float],
    own_failures: Sequence[OwnFailure],
    limits: DiffLimits,
) -> Verdict:
    """Judge the differences `sizes` against `allowed`. Both are by tensor.

    A side's own bug is a bug, whatever the difference. Its own `precision_loss` explains a
    difference in what that op computes, of the size that its check measured.
    """
    if any(failure.finding.verdict == Verdict.BUG for failure in own_failures):
        return Verdict.BUG
    if all(sizes[name] <= limit for name, limit in allowed.items()):
        return Verdict.ROUNDING
    explained = dict(allowed)
    coarse = [each for each in own_failures if each.finding.verdict == Verdict.PRECISION_LOSS]
    for failure in coarse:
        for name in failure.tensors:
            explained[name] += limits.lost_precision * failure.finding.relative_error
    if any("kv_quantised" in failure.finding.causes for failure in coarse):
        for name in explained.keys() & INPUTS:
            explained[name] = max(explained[name], limits.float8_inputs)
    is_explained = all(sizes[name] <= limit for name, limit in explained.items())
    return Verdict.PRECISION_LOSS if is_explained else Verdict.BUG
