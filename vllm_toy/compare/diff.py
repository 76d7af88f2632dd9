"""Compares two traces, at each attention layer and at each part of the whole model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vllm_toy.compare.judge import DIFF_LIMITS, DiffLimits, SiteDiff, judge
from vllm_toy.compare.measure import measure_layer, measure_parts
from vllm_toy.compare.sides import Side, Site, layer_sites, part_sites
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.results.report import Counters, PartResult, Report
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.results.totals import UnknownOp, skipped_ops, unknown_failures
from vllm_toy.results.trace_report import skipped_by_workers
from vllm_toy.trace.reader import Trace
from vllm_toy.trace.schema import TOWER_INPUTS, Stage, Status


@dataclass(frozen=True)
class Diff:
    """Two traces, and the result at each of their sites, in the order of the forward pass."""

    sides: tuple[Side, Side]
    layers: list[SiteDiff]
    parts: list[SiteDiff]
    unknown_ops: dict[Stage, UnknownOp]  # Of both sides.
    unmatched_rows: int  # In the layers that were compared, those that a side lacks a head of.
    unmatched_runs: list[str]  # The launches that share no row with the other side.
    diverged: dict[str, int]  # By prompt hash: the first position whose token differs.

    @property
    def first(self) -> SiteDiff | None:
        """The layer or part where the traces part: the earliest with the worst verdict."""
        layer = first_of(self.layers)
        part = first_of(self.parts)
        if layer is None or part is None:
            return layer or part
        if layer.verdict != part.verdict:
            return layer if layer.verdict.severity > part.verdict.severity else part
        return layer if _feeds(layer.site, part.site) else part

    @property
    def gaps(self) -> list[Skipped]:
        """What either trace should hold and does not."""
        gaps = [gap for side in self.sides for gap in side.gaps]
        for side in self.sides:
            # A side may lack a whole tower, if it got no image. It may not lack some layers.
            kinds = {kind for kind, _ in side.layers}
            if count := sum(x.site.kind in kinds and not side.has(x.site) for x in self.layers):
                what = f"in {side.label}, {count} of the other side's layers"
                gaps.append(Skipped.missing(what, may_hide_a_failure=True))
        return gaps

    @property
    def has_several_launches(self) -> bool:
        return any(len(side.launches) > 1 for side in self.sides)


def compared(results: Sequence[SiteDiff]) -> list[SiteDiff]:
    return [each for each in results if each.skipped is None]


def first_of(results: Sequence[SiteDiff]) -> SiteDiff | None:
    """The first with the worst verdict, of those that were compared and failed."""
    failed = [each for each in compared(results) if each.verdict != Verdict.ROUNDING]
    return max(failed, key=lambda each: each.verdict.severity, default=None)


def largest_of(results: Sequence[SiteDiff]) -> SiteDiff | None:
    return max(compared(results), key=lambda each: each.measured.largest, default=None)


def compare(first: Trace, second: Trace, limits: DiffLimits = DIFF_LIMITS) -> Diff:
    """Measure and judge every layer, and then every part, whose limits depend on the layers."""
    unknown_ops: dict[Stage, UnknownOp] = {}
    a = Side("A", first, unknown_ops)
    b = Side("B", second, unknown_ops)
    attention = _LayerWalk(a, b, limits)
    layers = [_worst(site, attention.results(site), a, b) for site in layer_sites(a, b)]
    whole_model = _PartWalk(a, b, limits, compared(layers))
    parts = [_worst(site, whole_model.results(site), a, b) for site in part_sites(a, b)]
    unmatched = [x.name for x in a.launches + b.launches if x.name not in attention.matched_runs]
    diverged = _diverged(a, b)
    return Diff((a, b), layers, parts, unknown_ops, attention.unmatched_rows, unmatched, diverged)


def _worst(site: Site, results: Sequence[SiteDiff], a: Side, b: Side) -> SiteDiff:
    """The worst of a site's results. A side's own bug counts even where no row was compared."""
    failures = a.failures(site) + b.failures(site)
    bugs = [each for each in failures if each.finding.verdict == Verdict.BUG]
    if results:
        worst = max(results, key=lambda each: (each.verdict.severity, each.excess))
    else:
        worst = SiteDiff(site, Verdict.UNCHECKED, (), skipped=_why_skipped(site, a, b))
    if bugs and worst.verdict != Verdict.BUG:
        return replace(worst, verdict=Verdict.BUG, own_failures=bugs)
    return worst


def _why_skipped(site: Site, a: Side, b: Side) -> Skipped:
    for side in (a, b):
        if not side.has(site):
            has_no_parts = site.is_part and not side.whole_model.parts
            because = f", because {side.whole_model.unchecked}" if has_no_parts else ""
            return Skipped(Reason.SIDE_LACKS_IT, site.name, f"missing from {side.label}{because}")
    for side in (a, b):
        if not site.is_part and (why := side.layers[site.kind, site.index].unchecked):
            because = f"unchecked in {side.label}, because {why}"
            return Skipped(Reason.SIDE_LEFT_IT_UNCHECKED, site.name, because)
    if lacking := " and ".join(side.label for side in (a, b) if site.key not in side.with_rows):
        what = "its output is" if site.is_part else "its rows are"
        return Skipped(Reason.SIDE_LACKS_ROWS, site.name, f"{what} missing from {lacking}")
    return Skipped(Reason.NO_SHARED_ROWS, site.name, "the two sides share no row")


class _Drift:
    """The largest difference so far along the model, which widens later limits."""

    def __init__(self) -> None:
        self._largest = 0.0
        self._coarse_output = 0.0

    @property
    def largest(self) -> float:
        return max(self._largest, self._coarse_output)

    def add(self, results: Sequence[SiteDiff]) -> None:
        """Add the results at one site."""
        if not results:
            return
        inputs = max(each.measured.inputs for each in results)
        output = max(each.measured.output for each in results)
        # A coarse attention kernel's output counts for the next layer alone, whose inputs then show
        # what came of it. Otherwise the worst head of any layer would widen every later limit.
        is_coarse = not results[0].site.is_part and results[0].failures_with(Verdict.PRECISION_LOSS)
        self._largest = max(self._largest, inputs, 0.0 if is_coarse else output)
        self._coarse_output = output if is_coarse else 0.0


class _LayerWalk:
    """Judges the attention layers in order, each launch of one side against each of the other."""

    def __init__(self, a: Side, b: Side, limits: DiffLimits) -> None:
        self.matched_runs: set[str] = set()
        self.unmatched_rows = 0
        self._sides = (a, b)
        self._limits = limits
        self._drifts = {pair: _Drift() for pair in itertools.product(a.launches, b.launches)}
        self._depth = 0

    def results(self, site: Site) -> list[SiteDiff]:
        rows = {launch: launch.load(site) for side in self._sides for launch in side.launches}
        results = []
        for (a, b), drift in self._drifts.items():
            failures = a.failures(site) + b.failures(site)
            found = [
                judge(site, measured, failures, self._depth, drift.largest, self._limits)
                for measured in measure_layer(site, rows[a], rows[b], a.uses_tf32 or b.uses_tf32)
            ]
            drift.add(found)
            results += [replace(each, runs=(a.name, b.name)) for each in found]
        self._depth += 1
        if results:
            self.matched_runs.update(run for each in results for run in each.runs)
            of_a, of_b = (
                {cell for launch in side.launches for first in rows[launch][:1] for cell in first}
                for side in self._sides
            )
            self.unmatched_rows += len({row for row, _ in of_a ^ of_b})
        return results


class _PartWalk:
    """Judges the parts in order. `layers` are the attention layers that were compared."""

    def __init__(self, a: Side, b: Side, limits: DiffLimits, layers: Sequence[SiteDiff]) -> None:
        self._sides = (a, b)
        self._limits = limits
        self._layers = layers
        self._measured = measure_parts(a, b, [layer.measured for layer in layers])
        self._drift = _Drift()

    def results(self, site: Site) -> list[SiteDiff]:
        failures = [failure for side in self._sides for failure in side.failures(site)]
        before = [layer.measured.largest for layer in self._layers if _feeds(layer.site, site)]
        earlier = max([self._drift.largest, *before])
        results = [
            judge(site, measured, failures, max(0, site.index), earlier, self._limits)
            for measured in self._measured.get(site.name, ())
        ]
        self._drift.add(results)
        return results


def _feeds(layer: Site, part: Site) -> bool:
    """Whether an attention layer runs before a part, or within it."""
    return layer.kind in TOWER_INPUTS or layer.index <= part.index


def _diverged(a: Side, b: Side) -> dict[str, int]:
    """By prompt, the first position at which two launches' tokens differ."""
    diverged: dict[str, int] = {}
    for x, y in itertools.product(a.launches, b.launches):
        first: dict[str, int] = {}
        for prompt, position in sorted(x.prefixes.keys() & y.prefixes.keys()):
            if x.prefixes[prompt, position].isdisjoint(y.prefixes[prompt, position]):
                first.setdefault(prompt, position)
        diverged |= first
    return diverged


def diff_report(diff: Diff) -> Report:
    """Turn a diff into the report that gives its verdict and exit code."""

    def results(sites: Sequence[SiteDiff]) -> tuple[PartResult, ...]:
        return tuple(
            PartResult(x.site.name, x.site.kind, Finding(x.verdict), x.site.layer) for x in sites
        )

    status = Status.total(side.status for side in diff.sides)
    counters = Counters.of(status, checks=sum(side.checks for side in diff.sides))
    # A side that loses precision is no finding of a diff, unless the two part there.
    bugs = [verdict for verdict in counters.failures if verdict == Verdict.BUG]
    return Report(
        layers=results(diff.layers),
        parts=results(diff.parts),
        unchecked=tuple(_not_compared(diff)),
        notes=tuple(_notes(diff)),
        counters=replace(counters, failures=(*bugs, *unknown_failures(diff.unknown_ops))),
    )


def _not_compared(diff: Diff) -> Iterator[Skipped]:
    if not compared(diff.parts):
        yield Skipped(
            Reason.OUT_OF_SCOPE,
            "anything after the last layer's attention, such as its MLP, the final norm and the "
            "logits. Earlier MLPs and norms show only in the next layer's inputs",
        )
    yield from (each.skipped for each in diff.layers + diff.parts if each.skipped)
    if not diff.parts:
        for side in diff.sides:
            why = f"{side.label} has no parts, because {side.whole_model.unchecked}"
            yield Skipped(Reason.SIDE_LACKS_IT, "the whole model", why)
    if diff.unmatched_rows:
        what = "Rows missing from one side, whole or in part, in all layers"
        yield Skipped(Reason.UNMATCHED_ROWS, what, count=diff.unmatched_rows)
    for prompt, position in diff.diverged.items():
        why = f"its tokens differ at position {position}"
        yield Skipped(Reason.TOKENS_DIVERGED, f"the later rows of prompt {prompt}", why)
    if diff.has_several_launches:
        for run in diff.unmatched_runs:
            yield Skipped(Reason.UNMATCHED_RUN, run)
    for side in diff.sides:
        for each in skipped_by_workers(side.status, side.whole_model.tokens_skipped(side.status)):
            yield replace(each, what=f"{side.label}: {each.what}")
    yield from skipped_ops(diff.unknown_ops)
    yield from diff.gaps


def _notes(diff: Diff) -> Iterator[str]:
    if layers := compared(diff.layers):
        limit, name = _widest_limit(layers, "query")
        yield (
            "Not seen: a fault that stays under a limit. "
            f"The limit on inputs reaches {limit:.2g}, at {name}."
        )
    if parts := compared(diff.parts):
        limit, name = _widest_limit(parts, "output")
        yield f"The limit on a part's output reaches {limit:.2g}, at {name}."
    if diff.has_several_launches:
        counts = " and ".join(f"{side.label} holds {len(side.launches)}" for side in diff.sides)
        yield (
            f"Starts of an engine: {counts}. Each was compared with each of the other side, and a "
            "layer shows its worst pair. To compare one, name its directory."
        )
    for side in diff.sides:
        counters = (side.status.verdicts, side.status.part_verdicts)
        if coarse := sum(counts.get(Verdict.PRECISION_LOSS, 0) for counts in counters):
            yield f"{side.label}: Own checks that say precision_loss: {coarse:,}"
        yield from (f"{side.label}: {text}" for text in side.copies)


def _widest_limit(results: Sequence[SiteDiff], tensor: str) -> tuple[float, str]:
    widest = max(results, key=lambda each: each.limits[tensor])
    return widest.limits[tensor], widest.site.name
