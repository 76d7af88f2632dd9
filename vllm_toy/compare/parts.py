"""Judges whether the outputs of each part differ by more than the two precisions explain."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vllm_toy.compare import limits
from vllm_toy.compare.layer import LayerDiff
from vllm_toy.compare.part_rows import Difference, differences
from vllm_toy.compare.sides import Side
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.precision import drift_roundoff
from vllm_toy.results.totals import PartSummary
from vllm_toy.trace.parts import PARITY_LOGITS

_INDEX = re.compile(r"\d+\Z")
_MIXERS = ("attention", "mla", "linear_attention", "layer")


class OwnPartFailure(NamedTuple):
    side: str
    finding: Finding


@dataclass(frozen=True)
class Part:
    name: str
    kind: str
    layer: str | None
    # The index of the last decoder layer whose attention it holds or follows, or -1.
    after_attention: int
    own_failures: list[OwnPartFailure]

    def failures_with(self, verdict: Verdict) -> list[OwnPartFailure]:
        return [each for each in self.own_failures if each.finding.verdict == verdict]


@dataclass(frozen=True)
class PartLeftOut(Part):
    reason: str

    @property
    def verdict(self) -> Verdict:
        return Verdict.BUG if self.failures_with(Verdict.BUG) else Verdict.UNCHECKED


@dataclass(frozen=True)
class PartDiff(Part):
    rows: int
    difference: float  # The root mean square of the rows' relative differences.
    limit: float

    @property
    def verdict(self) -> Verdict:
        if self.failures_with(Verdict.BUG):
            return Verdict.BUG
        if self.difference <= self.limit:
            return Verdict.ROUNDING
        coarse = self.failures_with(Verdict.PRECISION_LOSS)
        explained = sum(limits.lost_precision(each.finding.relative_error) for each in coarse)
        return Verdict.PRECISION_LOSS if self.difference <= self.limit + explained else Verdict.BUG


def compare_parts(a: Side, b: Side, layers: Sequence[LayerDiff]) -> list[PartDiff | PartLeftOut]:
    """In the order of the forward pass. `layers` are the attention layers that were compared."""
    worst = _worst_differences(a, b)
    unit = _roundoff(a, b, layers)
    largest_so_far = 0.0
    found: list[PartDiff | PartLeftOut] = []
    for part in _parts(a, b):
        difference = worst.get(part.name)
        if difference is None:
            found.append(PartLeftOut(**vars(part), reason=_why_left_out(part.name, a, b)))
            continue
        earlier = max(largest_so_far, _in_attention_before(part, layers))
        limit = limits.input_limit(unit, max(0, part.after_attention), earlier)
        if part.name != PARITY_LOGITS:
            limit = limits.part_limit(limit, difference.rows)
        size = difference.size
        found.append(PartDiff(**vars(part), rows=difference.rows, difference=size, limit=limit))
        largest_so_far = max(largest_so_far, size)
    return found


def _worst_differences(a: Side, b: Side) -> dict[str, Difference]:
    worst: dict[str, Difference] = {}
    for of_a, of_b in itertools.product(a.part_rows, b.part_rows):
        for by_part in differences(of_a, of_b):
            for name, difference in by_part.items():
                if name not in worst or difference.size > worst[name].size:
                    worst[name] = difference
    return worst


def _roundoff(a: Side, b: Side, layers: Sequence[LayerDiff]) -> float:
    """From the models' dtypes, since logits are often kept in a finer one."""
    named = [getattr(torch, manifest.dtype, None) for manifest in a.manifests + b.manifests]
    dtypes = [each for each in named if isinstance(each, torch.dtype) and each.is_floating_point]
    of_layers = [layer.measured.roundoff for layer in layers]
    return max([drift_roundoff(torch.float32, *dtypes), *of_layers])


def _in_attention_before(part: Part, layers: Sequence[LayerDiff]) -> float:
    """The largest difference in a tower, or in a decoder layer's attention that feeds the part."""
    before = [
        layer
        for layer in layers
        if layer.place.kind == "vision" or layer.place.index <= part.after_attention
    ]
    return max((layer.difference for layer in before), default=0.0)


def _in_order(a: Sequence[PartSummary], b: Sequence[PartSummary]) -> list[PartSummary]:
    """A part that only the second list has comes after the one that it follows there."""
    merged = list({part.name: part for part in a}.values())
    place = 0
    for part in b:
        names = [each.name for each in merged]
        if part.name in names:
            place = names.index(part.name) + 1
        else:
            merged.insert(place, part)
            place += 1
    return merged


def _parts(a: Side, b: Side) -> Iterator[Part]:
    attended = -1
    for part in _in_order(a.whole_model.parts, b.whole_model.parts):
        index = _INDEX.search(part.layer or "")
        if index:
            attended = max(attended, int(index[0]) - (part.kind not in _MIXERS))
        failures = [
            OwnPartFailure(side.label, failure.example.finding)
            for side in (a, b)
            for own in side.whole_model.parts
            if own.name == part.name
            for failure in own.failures
        ]
        yield Part(part.name, part.kind, part.layer, attended, failures)


def _why_left_out(name: str, a: Side, b: Side) -> str:
    for side in (a, b):
        whole = side.whole_model
        if not whole.parts:
            return f"missing from {side.label}, because {whole.unchecked}"
        if all(part.name != name for part in whole.parts):
            return f"missing from {side.label}"
    lacking = [side.label for side in (a, b) if not any(name in x.names for x in side.part_rows)]
    if lacking:
        return f"its output is missing from {' and '.join(lacking)}"
    return "the two sides share no row"
