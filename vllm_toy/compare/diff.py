"""Judges, layer by layer, whether two traces differ by more than their precisions explain."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from vllm_toy.compare import limits
from vllm_toy.compare.measure import INPUTS, Measurement, measure
from vllm_toy.compare.sides import Place, Side
from vllm_toy.oracle.finding import Verdict, worst_of
from vllm_toy.oracle.registry import OPS
from vllm_toy.trace.reader import Trace
from vllm_toy.trace.schema import Manifest, Record, Stage, running_order
from vllm_toy.trace.unknown_ops import UnknownOp
from vllm_toy.trace.verdict import Results

SIDE_LABELS = ("A", "B")


class Origin(enum.StrEnum):
    """Where in a layer the two sides part."""

    INPUTS = "inputs"
    ATTENTION = "attention"


class OwnFailure(NamedTuple):
    """A check that one side failed, whatever the other did."""

    side: str
    record: Record


@dataclass(frozen=True)
class LayerDiff:
    name: str
    place: Place
    measured: Measurement
    input_limit: float
    own_failures: list[OwnFailure]

    @property
    def output_limit(self) -> float:
        measured = self.measured
        return measured.growth * (measured.inputs + measured.roundoff)

    @property
    def differing_inputs(self) -> list[str]:
        return [name for name in INPUTS if self.measured.differences[name] > self.input_limit]

    @property
    def suspect_input(self) -> str:
        """The input that differs most. Within the limit, a failed rotation points at Q or K."""
        suspects = self.differing_inputs or ["query", "key"]
        return max(suspects, key=lambda name: self.measured.differences[name])

    @property
    def origin(self) -> Origin | None:
        records = [failure.record for failure in self.own_failures]
        bugs = [record for record in records if record.finding.verdict == Verdict.BUG]
        output_has_bug = any(OPS[record.stage].is_layer_output for record in bugs)
        if self.differing_inputs or (bugs and not output_has_bug):
            return Origin.INPUTS
        if output_has_bug or self.measured.output > self.output_limit:
            return Origin.ATTENTION
        return None

    @property
    def verdict(self) -> Verdict:
        if self.origin is None:
            return Verdict.ROUNDING
        own = worst_of(failure.record.finding.verdict for failure in self.own_failures)
        return Verdict.PRECISION_LOSS if own == Verdict.PRECISION_LOSS else Verdict.BUG


@dataclass(frozen=True)
class Diff:
    sides: list[list[Manifest]]  # Each side's runs.
    layers: list[LayerDiff]
    left_out: int  # Layers of either side that could not be compared.
    diverged: dict[str, int]  # By prompt hash: the first position whose token differs.
    unknown_ops: dict[Stage, UnknownOp]  # Of both sides.

    @property
    def results(self) -> Results:
        compared = [layer.verdict for layer in self.layers]
        parts = compared + [Verdict.UNCHECKED] * self.left_out
        return Results(parts, unknown_ops=self.unknown_ops.values())

    @property
    def first(self) -> LayerDiff | None:
        """The layer where the traces part: the first of those with the worst verdict."""
        parted = [layer for layer in self.layers if layer.origin]
        return max(parted, key=lambda layer: layer.verdict.severity, default=None)


def compare(first: Trace, second: Trace) -> Diff:
    unknown_ops: dict[Stage, UnknownOp] = {}
    a = Side(first, unknown_ops)
    b = Side(second, unknown_ops)
    layers = _compare_layers(a, b)
    return Diff(
        sides=[a.manifests, b.manifests],
        layers=layers,
        left_out=len(a.names.keys() | b.names.keys()) - len(layers),
        diverged=_diverged(a, b),
        unknown_ops=unknown_ops,
    )


def _compare_layers(a: Side, b: Side) -> list[LayerDiff]:
    uses_tf32 = a.uses_tf32 or b.uses_tf32
    shared = a.places_with_rows & b.places_with_rows
    layers: list[LayerDiff] = []
    largest_so_far = 0.0
    for place in sorted(shared, key=lambda place: running_order(place.kind, place.index)):
        name = a.names[place]
        measured = measure(name, a.rows(place), b.rows(place), uses_tf32)
        if measured is None:
            continue
        input_limit = limits.input_limit(measured.roundoff, len(layers), largest_so_far)
        own_failures = []
        for label, side in zip(SIDE_LABELS, (a, b), strict=True):
            own_failures += [OwnFailure(label, record) for record in side.failures(place)]
        layers.append(LayerDiff(name, place, measured, input_limit, own_failures))
        largest_so_far = max(largest_so_far, *measured.differences.values())
    return layers


def _diverged(a: Side, b: Side) -> dict[str, int]:
    diverged: dict[str, int] = {}
    for token in sorted(a.prefixes.keys() & b.prefixes.keys()):
        if a.prefixes[token].isdisjoint(b.prefixes[token]):
            diverged.setdefault(token.source, token.position)
    return diverged
