"""Compares two traces by layer and by part, each launch of one with each launch of the other."""

import itertools
from dataclasses import dataclass, field, replace

from vllm_toy.compare import limits
from vllm_toy.compare.layer import LayerDiff
from vllm_toy.compare.measure import measure
from vllm_toy.compare.part_rows import against_the_first
from vllm_toy.compare.parts import PartDiff, PartLeftOut, compare_parts
from vllm_toy.compare.sides import OwnFailure, Place, Recording, Rows, Side
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.results.report import Counters, PartResult, Report
from vllm_toy.results.skipped import Skipped
from vllm_toy.results.totals import UnknownOp, skipped_ops, unknown_failures
from vllm_toy.trace.reader import Trace
from vllm_toy.trace.schema import RowKey, Stage, Status, running_order


@dataclass(frozen=True)
class LeftOut:
    """A layer that ran on either side, and could not be compared."""

    name: str
    place: Place
    reason: str
    bugs: list[OwnFailure]

    @property
    def verdict(self) -> Verdict:
        return Verdict.BUG if self.bugs else Verdict.UNCHECKED


@dataclass
class Diff:
    sides: tuple[Side, Side]
    unknown_ops: dict[Stage, UnknownOp]  # Of both sides.
    layers: list[LayerDiff] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    unmatched_rows: int = 0  # In the layers that were compared, those that a side lacks a head of.
    unmatched_runs: list[str] = field(default_factory=list)
    # By prompt hash: the first position whose token differs.
    diverged: dict[str, int] = field(default_factory=dict)
    # The whole model's, in the order of the forward pass.
    all_parts: list[PartDiff | PartLeftOut] = field(default_factory=list)

    @property
    def parts(self) -> list[PartDiff]:
        return [part for part in self.all_parts if isinstance(part, PartDiff)]

    @property
    def parts_left_out(self) -> list[PartLeftOut]:
        return [part for part in self.all_parts if isinstance(part, PartLeftOut)]

    @property
    def status(self) -> Status:
        return Status.total(side.status for side in self.sides)

    @property
    def gaps(self) -> list[Skipped]:
        gaps = [gap for side in self.sides for gap in side.gaps]
        for side in self.sides:
            # A side may lack a whole tower, if it got no image. It may not lack some layers.
            kinds = {place.kind for place in side.layers}
            absent = [each.place for each in self.left_out if each.place not in side.layers]
            count = sum(place.kind in kinds for place in absent)
            if count:
                description = f"in {side.label}, {count} of the other side's layers"
                gaps.append(Skipped.missing(description, may_hide_a_failure=True))
        return gaps

    @property
    def results(self) -> Report:
        layers: list[LayerDiff | LeftOut] = [*self.layers, *self.left_out]
        status = self.status
        # A side that loses precision is no finding of a diff, unless the two part there.
        coarse = status.verdicts.pop(Verdict.PRECISION_LOSS, 0)
        status.verdicts[Verdict.ROUNDING] = status.verdicts.get(Verdict.ROUNDING, 0) + coarse
        status.part_verdicts.pop(Verdict.PRECISION_LOSS, None)
        checks = sum(side.checks for side in self.sides)
        return Report(
            layers=tuple(PartResult(x.name, x.place.kind, Finding(x.verdict)) for x in layers),
            parts=tuple(PartResult(x.name, x.kind, Finding(x.verdict)) for x in self.all_parts),
            unchecked=(*skipped_ops(self.unknown_ops), *self.gaps),
            counters=Counters.of(status, checks, unknown_failures(self.unknown_ops)),
        )

    @property
    def first(self) -> LayerDiff | None:
        """The layer where the traces part: the first of those with the worst verdict."""
        parted = [layer for layer in self.layers if layer.origin]
        return max(parted, key=lambda layer: layer.verdict.severity, default=None)

    @property
    def first_part(self) -> PartDiff | None:
        """The same, among the parts of the whole model."""
        parted = [part for part in self.parts if part.verdict != Verdict.ROUNDING]
        return max(parted, key=lambda part: part.verdict.severity, default=None)

    @property
    def start(self) -> LayerDiff | PartDiff | None:
        """Of `first` and `first_part`, the one with the worse verdict, or else the earlier."""
        layer = self.first
        part = self.first_part
        if layer is None or part is None:
            return layer or part
        if layer.verdict != part.verdict:
            return layer if layer.verdict.severity > part.verdict.severity else part
        is_before = layer.place.kind != "vision" and part.after_attention < layer.place.index
        return part if is_before else layer

    @property
    def largest(self) -> LayerDiff | None:
        return max(self.layers, key=lambda layer: layer.difference, default=None)

    @property
    def largest_part(self) -> PartDiff | None:
        return max(self.parts, key=lambda part: part.difference, default=None)


class _Pairing:
    """A launch of each side, followed through the layers."""

    def __init__(self, sides: tuple[Side, Side], a: Recording, b: Recording) -> None:
        self.a = a
        self.b = b
        self._labels = [side.label for side in sides]
        self._largest_so_far = 0.0
        # A coarse kernel's output counts for the next layer alone, whose inputs then show what
        # came of it. Otherwise the worst head of any layer would widen every later limit.
        self._last_coarse_output = 0.0

    def compare(
        self, name: str, place: Place, depth: int, takes: dict[Recording, list[Rows]]
    ) -> list[LayerDiff]:
        a = self.a
        b = self.b
        own_failures = []
        for label, recording in zip(self._labels, (a, b), strict=True):
            own_failures += [OwnFailure(label, record) for record in recording.failures(place)]
        earlier = max(self._largest_so_far, self._last_coarse_output)
        found = []
        for of_a, of_b in against_the_first(takes[a], takes[b]):
            measured = measure(name, of_a, of_b, a.uses_tf32 or b.uses_tf32)
            if measured is not None:
                limit = limits.input_limit(measured.roundoff, depth, earlier)
                runs = (a.name, b.name)
                found.append(LayerDiff(name, place, measured, limit, own_failures, runs))
        if found:
            self._remember(found)
        return found

    def _remember(self, takes: list[LayerDiff]) -> None:
        inputs = max(layer.measured.inputs for layer in takes)
        output = max(layer.measured.output for layer in takes)
        if takes[0].failures_with(Verdict.PRECISION_LOSS):
            self._largest_so_far = max(self._largest_so_far, inputs)
            self._last_coarse_output = output
        else:
            self._largest_so_far = max(self._largest_so_far, inputs, output)
            self._last_coarse_output = 0.0


def compare(first: Trace, second: Trace) -> Diff:
    unknown_ops: dict[Stage, UnknownOp] = {}
    a = Side("A", first, unknown_ops)
    b = Side("B", second, unknown_ops)
    diff = Diff((a, b), unknown_ops)
    recordings = a.recordings + b.recordings
    pairings = [_Pairing((a, b), *pair) for pair in itertools.product(a.recordings, b.recordings)]
    matched: set[str] = set()
    for depth, place in enumerate(_places_that_ran(a, b)):
        name = (a.layers.get(place) or b.layers[place]).name
        takes = {recording: recording.takes(place) for recording in recordings}
        found = [each for pair in pairings for each in pair.compare(name, place, depth, takes)]
        failures = a.failures(place) + b.failures(place)
        bugs = [each for each in failures if each.record.finding.verdict == Verdict.BUG]
        if not found:
            diff.left_out.append(LeftOut(name, place, _why_left_out(place, a, b), bugs))
            continue
        matched.update(run for layer in found for run in layer.runs)
        diff.layers.append(_worst(found, bugs))
        diff.unmatched_rows += len({key for key, _ in _cells(a, takes) ^ _cells(b, takes)})
    diff.unmatched_runs = [each.name for each in recordings if each.name not in matched]
    for pairing in pairings:
        diff.diverged |= _diverged(pairing.a, pairing.b)
    diff.all_parts = compare_parts(a, b, diff.layers)
    return diff


def _cells(side: Side, takes: dict[Recording, list[Rows]]) -> set[tuple[RowKey, int]]:
    """Each row and head that the side has of a layer."""
    first_takes = [takes[each][0] for each in side.recordings if takes[each]]
    return {(key, head) for rows in first_takes for key, heads in rows.items() for head in heads}


def _worst(found: list[LayerDiff], bugs: list[OwnFailure]) -> LayerDiff:
    """`bugs` include those of launches that share no row with the other side."""
    worst = max(found, key=lambda layer: (layer.verdict.severity, layer.excess))
    if bugs and worst.verdict != Verdict.BUG:
        return replace(worst, own_failures=bugs)
    return worst


def _places_that_ran(a: Side, b: Side) -> list[Place]:
    """All but a tower in which neither side checked anything."""
    places = a.layers.keys() | b.layers.keys()
    if "vision" not in a.kinds_checked | b.kinds_checked:
        unwatched = {place for side in (a, b) for place, x in side.layers.items() if x.unchecked}
        places = {place for place in places if place.kind != "vision" or place in unwatched}
    return sorted(places, key=lambda place: running_order(place.kind, place.index))


def _why_left_out(place: Place, a: Side, b: Side) -> str:
    for side in (a, b):
        if place not in side.layers:
            return f"missing from {side.label}"
    for side in (a, b):
        if side.layers[place].unchecked:
            return f"unchecked in {side.label}, because {side.layers[place].unchecked}"
    for side in (a, b):
        if not side.has_rows(place):
            return f"its rows are missing from {side.label}"
    return "the two sides share no row"


def _diverged(a: Recording, b: Recording) -> dict[str, int]:
    diverged: dict[str, int] = {}
    for token in sorted(a.prefixes.keys() & b.prefixes.keys()):
        if a.prefixes[token].isdisjoint(b.prefixes[token]):
            diverged.setdefault(token.source, token.position)
    return diverged
