"""Reads one trace for a diff: its layers and parts, the rows that it kept, and its own failures."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import safetensors
import safetensors.torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.op import ATTENTION_TENSORS
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.registry import OPS
from vllm_toy.results.audit import Audit
from vllm_toy.results.totals import PartSummary, UnknownOp
from vllm_toy.results.whole_model import WholeModel
from vllm_toy.trace.case_files import load_case
from vllm_toy.trace.reader import Trace, file_of
from vllm_toy.trace.run import WorkerRun, launches
from vllm_toy.trace.schema import (
    TOWER_INPUTS,
    Kind,
    Layer,
    Record,
    RowKey,
    Stage,
    Status,
    UnknownRecord,
    running_order,
)

K = TypeVar("K")
V = TypeVar("V")

# What both sides know a site by: an attention layer's kind and index, or a part's name.
SiteKey = tuple[Kind, int] | str
Cell = tuple[RowKey, int]  # A row and a global head.

_BLOCK_NUMBER = re.compile(r"\d+\Z")
_MIXERS = ("attention", "mla", "linear_attention", "layer")


@dataclass(frozen=True)
class Site:
    """An attention layer, or a part of the whole model: a place where two traces are compared."""

    name: str
    kind: str
    # For a part, that of the last decoder layer whose attention it holds or follows, or -1.
    index: int
    is_part: bool = False
    layer: str | None = None  # The path of the layer that holds a part.

    @property
    def key(self) -> SiteKey:
        return self.name if self.is_part else (self.kind, self.index)


class OwnFailure(NamedTuple):
    """A check that one side failed by itself, whatever the other side computed."""

    side: str
    finding: Finding
    record: Record | None = None  # None for a part.

    @property
    def tensors(self) -> tuple[str, ...]:
        """The tensors that the failing op computes."""
        is_rope = self.record is not None and not OPS[self.record.stage].is_layer_output
        return ("query", "key") if is_rope else ("output",)


class LayerRows:
    """The attention rows and the failures of one start of an engine, over all its ranks."""

    def __init__(self, side: str, name: str) -> None:
        self.name = name
        self.uses_tf32 = False  # Its float32 tensors are then less exact than they look.
        # By prompt and position: the hashes of the tokens up to there.
        self.prefixes: dict[tuple[str, int], set[str]] = defaultdict(set)
        self._side = side
        self._with_rows: dict[SiteKey, list[Record]] = defaultdict(list)
        self._failures: dict[SiteKey, dict[tuple[Verdict, Stage], Record]] = defaultdict(dict)

    def add(self, record: Record, key: SiteKey) -> None:
        finding = record.finding
        self.uses_tf32 |= finding.dtype == "tf32"
        if record.parity:
            self._with_rows[key].append(record)
            for row in record.parity_rows:
                self.prefixes[row.source, row.position].add(row.prefix)
        if record.failed:
            known = self._failures[key].setdefault((finding.verdict, record.stage), record)
            is_coarser = finding.relative_error > known.finding.relative_error
            if finding.verdict == Verdict.PRECISION_LOSS and is_coarser:
                self._failures[key][finding.verdict, record.stage] = record

    def failures(self, site: Site) -> list[OwnFailure]:
        """Return each op's first bug, and its largest loss of precision."""
        return [OwnFailure(self._side, x.finding, x) for x in self._failures[site.key].values()]

    def load(self, site: Site) -> list[dict[Cell, Sequence[Tensor]]]:
        """Read a layer's Q, K, V and output, each `[D]`, by repeat and cell."""
        return _by_repeat(cell for record in self._with_rows[site.key] for cell in _cells(record))


class PassFile(NamedTuple):
    """The file in which one pass of the whole model kept its parts' outputs."""

    path: Path
    num_rows: int

    def names(self) -> list[str]:
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                return list(file.keys())
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"cannot read {self.path}: {error}") from None

    def load(self) -> dict[str, Tensor]:
        """Read each part's output, `[rows, width]`."""
        tensors = safetensors.torch.load_file(self.path)
        if any(x.ndim != 2 or len(x) != self.num_rows for x in tensors.values()):
            raise InputError(f"{self.path} does not match its pass")
        return tensors


PassRows = dict[RowKey, tuple[PassFile, int]]  # Each row's file, and its number there.


class Side:
    """One of the two traces. Records of unknown ops are counted in `unknown_ops`."""

    def __init__(self, label: str, trace: Trace, unknown_ops: dict[Stage, UnknownOp]) -> None:
        self.label = label
        self.manifests = [run.manifest for run in trace.runs]
        self.status = Status.total(run.status for run in trace.runs)
        self.copies = trace.copies
        self.checks = 0
        self.kinds_checked: set[Kind] = set()
        self.layers: dict[tuple[Kind, int], Layer] = {}
        self.with_rows: set[SiteKey] = set()
        self.launches: list[LayerRows] = []
        audit = Audit(trace)
        for launch in launches(trace.runs):
            self.launches.append(LayerRows(label, launch.name))
            for run in launch.runs:
                self._add_records(run, audit, unknown_ops)
        self.whole_model = WholeModel.of(trace, audit)
        # By run, and then by repeat.
        self.pass_rows = [_by_repeat(self._read_passes(run)) for run in trace.runs]
        self.gaps = audit.gaps

    def _add_records(
        self, run: WorkerRun, audit: Audit, unknown_ops: dict[Stage, UnknownOp]
    ) -> None:
        keys = _layer_keys(run.manifest.layers)
        self.layers |= {keys[layer.name]: layer for layer in run.manifest.layers}
        for record in audit.records(run):
            if isinstance(record, UnknownRecord):
                unknown_ops.setdefault(record.stage, UnknownOp()).add(record)
                continue
            key = keys[record.layer]
            self.launches[-1].add(record, key)
            self.checks += 1
            self.kinds_checked.add(key[0])
            if record.parity:
                self.with_rows.add(key)

    def _read_passes(self, run: WorkerRun) -> Iterator[tuple[RowKey, tuple[PassFile, int]]]:
        for made in run.passes():
            if made.parity is None:
                continue
            file = PassFile(run.file(made.parity), len(made.parity_rows))
            if file.path.exists():  # Otherwise the audit names it.
                self.with_rows.update(file.names())
                yield from ((key, (file, number)) for number, key in enumerate(made.parity_rows))

    def has(self, site: Site) -> bool:
        if site.is_part:
            return any(part.name == site.name for part in self.whole_model.parts)
        return site.key in self.layers

    def failures(self, site: Site) -> list[OwnFailure]:
        if not site.is_part:
            return [failure for launch in self.launches for failure in launch.failures(site)]
        own = (part for part in self.whole_model.parts if part.name == site.name)
        return [OwnFailure(self.label, x.example.finding) for part in own for x in part.failures]


def layer_sites(a: Side, b: Side) -> list[Site]:
    """The attention layers of either side in running order, without a tower that got no input."""
    keys = a.layers.keys() | b.layers.keys()
    idle = TOWER_INPUTS.keys() - a.kinds_checked - b.kinds_checked
    unwatched = {key for side in (a, b) for key, x in side.layers.items() if x.unchecked}
    keys = {key for key in keys if key[0] not in idle or key in unwatched}
    named = b.layers | a.layers
    return [Site(named[key].name, *key) for key in sorted(keys, key=lambda x: running_order(*x))]


def part_sites(a: Side, b: Side) -> Iterator[Site]:
    """The parts of either side, in the order of the forward pass."""
    attended = -1
    for part in _merged(a.whole_model.parts, b.whole_model.parts):
        number = _BLOCK_NUMBER.search(part.layer or "")
        if number:
            attended = max(attended, int(number[0]) - (part.kind not in _MIXERS))
        yield Site(part.name, part.kind, attended, is_part=True, layer=part.layer)


def _merged(a: Sequence[PartSummary], b: Sequence[PartSummary]) -> list[PartSummary]:
    """Merge two lists of parts. One that only `b` has comes after the one that it follows there."""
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


def _layer_keys(layers: Sequence[Layer]) -> dict[str, tuple[Kind, int]]:
    """Key layers by name. A state-space layer beside attention, in one block, gets its own kind."""
    taken = {(layer.kind, layer.index) for layer in layers if not layer.unchecked}
    keys = {}
    for layer in layers:
        is_beside = layer.unchecked and (layer.kind, layer.index) in taken
        keys[layer.name] = (f"{layer.kind} mixer" if is_beside else layer.kind, layer.index)
    return keys


def _cells(record: Record) -> Iterator[tuple[Cell, Sequence[Tensor]]]:
    """Read a record's rows, and split them by row and head."""
    path = file_of(record, record.parity or "")
    tensors = load_case(path).pick(*ATTENTION_TENSORS)  # Each [rows, heads, D].
    for x in tensors:
        if x.ndim != 3 or x.shape[:2] != (len(record.parity_rows), tensors[0].shape[1]):
            raise InputError(f"{path} does not match its record")
    for key, *row in zip(record.parity_rows, *tensors, strict=True):
        for head, vectors in enumerate(zip(*row, strict=True), record.first_head):
            yield (key, head), vectors


def _by_repeat(rows: Iterable[tuple[K, V]]) -> list[dict[K, V]]:
    """Group rows as they were first computed, as they were computed a second time, and so on."""
    repeats: list[dict[K, V]] = []
    seen: Counter[K] = Counter()
    for key, row in rows:
        if seen[key] == len(repeats):
            repeats.append({})
        repeats[seen[key]][key] = row
        seen[key] += 1
    return repeats
