"""Compares the rows that two traces share, layer by layer."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vllm_toy.compare import limits as drift
from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import Verdict, worst_of
from vllm_toy.trace.cases import ATTENTION_TENSORS
from vllm_toy.trace.files import load_case
from vllm_toy.trace.reader import Trace, file_of
from vllm_toy.trace.schema import Kind, Record, RowKey

Place = tuple[Kind, int]


@dataclass
class _Side:
    """One trace's parity records and failures, by layer."""

    names: dict[Place, str] = field(default_factory=dict)
    records: dict[Place, list[Record]] = field(default_factory=lambda: defaultdict(list))
    failures: dict[Place, dict[tuple[str, str | None], Record]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    prefixes: dict[tuple[str, int], set[str]] = field(default_factory=lambda: defaultdict(set))
    uses_tf32: bool = False  # Its float32 tensors are then less exact than they look.

    @classmethod
    def of(cls, trace: Trace) -> "_Side":
        side = cls()
        for run in trace.runs:
            places = {layer.name: (layer.kind, layer.index) for layer in run.manifest.layers}
            side.names |= {place: name for name, place in places.items()}
            for record in run.records():
                place = places[record.layer]
                side.uses_tf32 |= record.finding.dtype == "tf32"
                if record.parity:
                    side.records[place].append(record)
                    for row in record.parity_rows:
                        side.prefixes[row.source, row.position].add(row.prefix)
                if record.failed:
                    side.failures[place].setdefault((record.finding.verdict, record.stage), record)
        return side

    def rows(self, place: Place) -> dict[RowKey, dict[int, list[Tensor]]]:
        """By row and global head: Q, K, V and the output, each `[D]`."""
        rows: dict[RowKey, dict[int, list[Tensor]]] = defaultdict(dict)
        for record in self.records[place]:
            path = file_of(record, record.parity or "")
            tensors = load_case(path).pick(*ATTENTION_TENSORS)
            if any(
                x.ndim != 3 or x.shape[:2] != (len(record.parity_rows), tensors[0].shape[1])
                for x in tensors
            ):
                raise InputError(f"{path} does not match its record")
            for key, *row in zip(record.parity_rows, *tensors, strict=True):
                for head, *parts in zip(range(record.first_head, 2**31), *row, strict=False):
                    rows[key].setdefault(head, parts)
        return rows


@dataclass
class LayerDiff:
    name: str
    kind: Kind
    index: int
    rows: int
    # Relative differences, each in the head where it is largest.
    differences: dict[str, float]
    heads: dict[str, int]
    roundoff: float
    input_limit: float = 0.0
    output_limit: float = 0.0
    verdict: Verdict = Verdict.ROUNDING
    origin: str | None = None  # "inputs" or "attention", where a limit is exceeded.
    explanation: str = ""

    @property
    def inputs(self) -> float:
        return max(self.differences[name] for name in ATTENTION_TENSORS[:3])


def _measure(
    name: str, place: Place, a: dict[RowKey, Any], b: dict[RowKey, Any], uses_tf32: bool
) -> LayerDiff | None:
    keys = [key for key in a if key in b]
    cells = [(row, head, key) for row, key in enumerate(keys) for head in a[key] if head in b[key]]
    if not cells:
        return None
    rows, heads = (torch.tensor(column) for column in list(zip(*cells, strict=True))[:2])
    differences, worst_heads, roundoff = {}, {}, 0.0
    for index, tensor in enumerate(ATTENTION_TENSORS):
        sides = [[side[key][head][index] for _, head, key in cells] for side in (a, b)]
        if len({x.shape for side in sides for x in side}) > 1:
            raise InputError(
                f"the traces come from different models: the head sizes of {name} differ"
            )
        dtypes = {x.dtype for side in sides for x in side}
        roundoff = max(roundoff, drift.roundoff(*dtypes, uses_tf32=uses_tf32))
        x, y = (torch.stack(side).double() for side in sides)
        # Against the row's typical head, so that neither a quiet head nor a huge row dominates.
        sizes = (x.square() + y.square()).sum(dim=1).nan_to_num_(0, 0) / 2
        typical = rows.bincount(sizes) / rows.bincount()
        squares = (x - y).square().sum(dim=1).nan_to_num_(math.inf, math.inf)
        relative = (squares / typical[rows].maximum(sizes)).nan_to_num_(0, math.inf)
        by_head = (heads.bincount(relative) / heads.bincount().clamp(min=1)).sqrt()
        differences[tensor], worst_heads[tensor] = float(by_head.max()), int(by_head.argmax())
    worst = [a[key][head] for _, head, key in cells if head == worst_heads["output"]]
    growth = drift.growth_in_attention(*(torch.stack([row[n] for row in worst]) for n in (0, 1)))
    layer = LayerDiff(name, *place, len(keys), differences, worst_heads, roundoff)
    layer.output_limit = growth * (layer.inputs + roundoff)
    return layer


def _judge(
    layer: LayerDiff, depth: int, earlier: float, failures: list[tuple[str, Record]]
) -> None:
    """`earlier` is the largest difference in the `depth` layers before this one."""
    layer.input_limit = max(
        drift.fresh_limit(layer.roundoff, depth), drift.GROWTH_BETWEEN_LAYERS * earlier
    )
    differing = [
        name for name in ATTENTION_TENSORS[:3] if layer.differences[name] > layer.input_limit
    ]
    worst = worst_of(record.finding.verdict for _, record in failures)
    found = [
        f" {side}'s own {r.stage} check says {r.finding.verdict} ({', '.join(r.finding.causes)})."
        for side, r in failures
    ]
    attention_failed = any(
        r.stage == "attention" and r.finding.verdict == Verdict.BUG for _, r in failures
    )
    if differing or (worst == Verdict.BUG and not attention_failed):
        layer.origin = "inputs"
        name = max(differing or ATTENTION_TENSORS[:2], key=layer.differences.__getitem__)
        size, head = layer.differences[name], layer.heads[name]
        text = f"Its inputs already differ: the {name} by {size:.2g} in head {head}."
        if not found:
            text += " Look at the projections, RoPE, norms and MLP that run before it."
    elif attention_failed or layer.differences["output"] > layer.output_limit:
        layer.origin = "attention"
        text = (
            f"Attention did it: inputs that agree to {layer.inputs:.2g} give outputs that differ "
            f"by {layer.differences['output']:.2g} in head {layer.heads['output']}."
        )
        if not found:
            text += " Each side matches its own settings, so compare their scale, window and mask."
    else:
        return
    layer.verdict = Verdict.PRECISION_LOSS if worst == Verdict.PRECISION_LOSS else Verdict.BUG
    layer.explanation = text + "".join(found)


@dataclass
class Diff:
    sides: list[str]
    layers: list[LayerDiff]
    diverged: dict[str, int]  # By prompt hash: the first position whose token differs.

    @property
    def verdict(self) -> Verdict:
        return worst_of(layer.verdict for layer in self.layers)

    @property
    def first(self) -> LayerDiff | None:
        return next(
            (layer for layer in self.layers if layer.origin and layer.verdict == self.verdict), None
        )

    @property
    def headline(self) -> str:
        if not self.layers:
            return "No rows in common. Record the same prompts twice with --toy-shadow-parity."
        if (first := self.first) is None:
            return f"In all {len(self.layers)} layers, the two precisions explain the difference."
        return f"The traces part at {first.name}. {first.explanation}"

    @property
    def advice(self) -> str:
        if not self.layers:
            return "Send both machines the same prompts and images."
        if (first := self.first) is None:
            return "Nothing in these layers needs fixing."
        return (
            f"Start with {first.name}; later layers inherit its difference. "
            "vllm-toy report on each trace gives that side's own findings."
        )

    @property
    def caveats(self) -> list[str]:
        return [
            f"Prompt {prompt}: tokens differ at position {position}; later rows are left out."
            for prompt, position in self.diverged.items()
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "first_layer": self.first and self.first.name,
            "origin": self.first and self.first.origin,
            "summary": self.headline,
            "sides": self.sides,
            "diverged": self.diverged,
            "layers": self.layers,
        }


def compare(first: Trace, second: Trace) -> Diff:
    a, b = _Side.of(first), _Side.of(second)
    layers: list[LayerDiff] = []
    earlier = 0.0
    uses_tf32 = a.uses_tf32 or b.uses_tf32
    for place in sorted(
        a.records.keys() & b.records.keys(), key=lambda place: (place[0] != "vision", place[1])
    ):
        layer = _measure(a.names[place], place, a.rows(place), b.rows(place), uses_tf32)
        if layer is not None:
            failures = [
                (label, r)
                for label, side in (("A", a), ("B", b))
                for r in side.failures[place].values()
            ]
            _judge(layer, len(layers), earlier, failures)
            earlier = max(earlier, *layer.differences.values())
            layers.append(layer)
    diverged: dict[str, int] = {}
    for source, position in sorted(a.prefixes.keys() & b.prefixes.keys()):
        if not a.prefixes[source, position] & b.prefixes[source, position]:
            diverged.setdefault(source, position)
    sides = [
        "; ".join(dict.fromkeys(run.manifest.title for run in trace.runs)) or "no runs"
        for trace in (first, second)
    ]
    return Diff(sides, layers, diverged)
