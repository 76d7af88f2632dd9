"""Reads what one trace brings to a diff: its parity rows and its own failures, by layer."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.op import ATTENTION_TENSORS
from vllm_toy.oracle.finding import Verdict
from vllm_toy.trace.case_files import load_case
from vllm_toy.trace.reader import Trace, file_of
from vllm_toy.trace.schema import Kind, Record, RowKey, Stage
from vllm_toy.trace.unknown_ops import UnknownOp, UnknownRecord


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


class _FailureKind(NamedTuple):
    verdict: Verdict
    stage: Stage


Rows = dict[RowKey, dict[int, HeadRow]]  # By row and global head.


class Side:
    def __init__(self, trace: Trace, unknown_ops: dict[Stage, UnknownOp]) -> None:
        """Records of unknown ops are counted in `unknown_ops`, which both sides share."""
        self.manifests = [run.manifest for run in trace.runs]
        self.names: dict[Place, str] = {}
        self.prefixes: dict[Token, set[str]] = defaultdict(set)
        self.uses_tf32 = False  # Its float32 tensors are then less exact than they look.
        self._with_rows: dict[Place, list[Record]] = defaultdict(list)
        self._failures: dict[Place, dict[_FailureKind, Record]] = defaultdict(dict)
        for run in trace.runs:
            places = {layer.name: Place(layer.kind, layer.index) for layer in run.manifest.layers}
            self.names |= {place: name for name, place in places.items()}
            for record in run.records():
                if isinstance(record, UnknownRecord):
                    unknown_ops.setdefault(record.stage, UnknownOp()).add(record)
                else:
                    self._add(record, places[record.layer])

    def _add(self, record: Record, place: Place) -> None:
        self.uses_tf32 |= record.finding.dtype == "tf32"
        if record.parity:
            self._with_rows[place].append(record)
            for row in record.parity_rows:
                self.prefixes[Token(row.source, row.position)].add(row.prefix)
        if record.failed:
            kind = _FailureKind(record.finding.verdict, record.stage)
            self._failures[place].setdefault(kind, record)

    @property
    def places_with_rows(self) -> set[Place]:
        return set(self._with_rows)

    def failures(self, place: Place) -> list[Record]:
        """The first of each verdict and op."""
        return list(self._failures[place].values())

    def rows(self, place: Place) -> Rows:
        rows: Rows = defaultdict(dict)
        for record in self._with_rows[place]:
            tensors = _parity_tensors(record)
            for key, *row in zip(record.parity_rows, *tensors, strict=True):
                for head, parts in enumerate(zip(*row, strict=True), record.first_head):
                    rows[key].setdefault(head, HeadRow(*parts))
        return rows


def _parity_tensors(record: Record) -> list[Tensor]:
    """Q, K, V and the output, each `[rows, heads, D]`."""
    path = file_of(record, record.parity or "")
    tensors = load_case(path).pick(*ATTENTION_TENSORS)
    query = tensors[0]
    for tensor in tensors:
        if tensor.ndim != 3 or tensor.shape[:2] != (len(record.parity_rows), query.shape[1]):
            raise InputError(f"{path} does not match its record")
    return tensors
