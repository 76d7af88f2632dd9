"""Reads what one trace brings to a diff: its parity rows and its own failures, by layer."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vllm_toy.compare.part_rows import PartRows
from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.op import ATTENTION_TENSORS
from vllm_toy.oracle.finding import Verdict
from vllm_toy.results.audit import Audit
from vllm_toy.results.totals import UnknownOp
from vllm_toy.results.whole_model import WholeModel
from vllm_toy.trace.case_files import load_case
from vllm_toy.trace.reader import Trace, file_of
from vllm_toy.trace.run import launches
from vllm_toy.trace.schema import Kind, Layer, Record, RowKey, Stage, Status, UnknownRecord


@dataclass(frozen=True)
class Place:
    """A layer, whatever each side calls it."""

    kind: Kind
    index: int


class Token(NamedTuple):
    source: str  # A hash of its prompt.
    position: int


class HeadRow(NamedTuple):
    """One head of one row. Each tensor is `[D]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor


class OwnFailure(NamedTuple):
    """A check that one side failed, whatever the other did."""

    side: str
    record: Record


class _FailureKind(NamedTuple):
    verdict: Verdict
    stage: Stage


Rows = dict[RowKey, dict[int, HeadRow]]  # By row and global head.


class Recording:
    """What one start of an engine kept, over all its ranks."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.uses_tf32 = False  # Its float32 tensors are then less exact than they look.
        self.prefixes: dict[Token, set[str]] = defaultdict(set)
        self._with_rows: dict[Place, list[Record]] = defaultdict(list)
        self._failures: dict[Place, dict[_FailureKind, Record]] = defaultdict(dict)

    def add(self, record: Record, place: Place) -> None:
        finding = record.finding
        self.uses_tf32 |= finding.dtype == "tf32"
        if record.parity:
            self._with_rows[place].append(record)
            for row in record.parity_rows:
                self.prefixes[Token(row.source, row.position)].add(row.prefix)
        if record.failed:
            kind = _FailureKind(finding.verdict, record.stage)
            known = self._failures[place].setdefault(kind, record)
            is_coarser = finding.relative_error > known.finding.relative_error
            if finding.verdict == Verdict.PRECISION_LOSS and is_coarser:
                self._failures[place][kind] = record

    def failures(self, place: Place) -> list[Record]:
        """Of each op, the first bug and the largest loss of precision."""
        return list(self._failures[place].values())

    def has_rows(self, place: Place) -> bool:
        return bool(self._with_rows[place])

    def takes(self, place: Place) -> list[Rows]:
        """Every row as it was first computed, then as it was computed a second time, and so on."""
        takes: list[Rows] = []
        seen: dict[tuple[RowKey, int], int] = defaultdict(int)
        for record in self._with_rows[place]:
            tensors = _parity_tensors(record)
            for key, *row in zip(record.parity_rows, *tensors, strict=True):
                for head, parts in enumerate(zip(*row, strict=True), record.first_head):
                    take = seen[key, head]
                    seen[key, head] += 1
                    if take == len(takes):
                        takes.append(defaultdict(dict))
                    takes[take][key][head] = HeadRow(*parts)
        return takes


def _places(layers: tuple[Layer, ...]) -> dict[str, Place]:
    """By name. A state-space layer may run beside attention, in the same block."""
    taken = {(layer.kind, layer.index) for layer in layers if not layer.unchecked}
    places = {}
    for layer in layers:
        is_beside = layer.unchecked and (layer.kind, layer.index) in taken
        places[layer.name] = Place(f"{layer.kind} mixer" if is_beside else layer.kind, layer.index)
    return places


class Side:
    def __init__(self, label: str, trace: Trace, unknown_ops: dict[Stage, UnknownOp]) -> None:
        """Records of unknown ops are counted in `unknown_ops`, which both sides share."""
        self.label = label
        self.manifests = [run.manifest for run in trace.runs]
        self.status = Status.total(run.status for run in trace.runs)
        self.copies = trace.copies
        self.checks = 0
        self.layers: dict[Place, Layer] = {}
        self.kinds_checked: set[Kind] = set()
        self.recordings: list[Recording] = []
        audit = Audit(trace)
        for launch in launches(trace.runs):
            recording = Recording(launch.name)
            self.recordings.append(recording)
            for run in launch.runs:
                places = _places(run.manifest.layers)
                self.layers |= {places[layer.name]: layer for layer in run.manifest.layers}
                for record in audit.records(run):
                    if isinstance(record, UnknownRecord):
                        unknown_ops.setdefault(record.stage, UnknownOp()).add(record)
                        continue
                    recording.add(record, places[record.layer])
                    self.checks += 1
                    self.kinds_checked.add(places[record.layer].kind)
        self.whole_model = WholeModel.of(trace, audit)
        self.part_rows = [PartRows(run) for run in trace.runs]
        self.gaps = audit.gaps

    def failures(self, place: Place) -> list[OwnFailure]:
        records = [record for each in self.recordings for record in each.failures(place)]
        return [OwnFailure(self.label, record) for record in records]

    def has_rows(self, place: Place) -> bool:
        return any(each.has_rows(place) for each in self.recordings)


def _parity_tensors(record: Record) -> list[Tensor]:
    """Q, K, V and the output, each `[rows, heads, D]`."""
    path = file_of(record, record.parity or "")
    tensors = load_case(path).pick(*ATTENTION_TENSORS)
    query = tensors[0]
    for tensor in tensors:
        if tensor.ndim != 3 or tensor.shape[:2] != (len(record.parity_rows), query.shape[1]):
            raise InputError(f"{path} does not match its record")
    return tensors
