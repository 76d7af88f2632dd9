"""What the serving thread hands to the checker."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from vllm_toy.integration.requests import DecoderPhase
from vllm_toy.oracle.finding import Finding, Numbering
from vllm_toy.oracle.op import Case, Op
from vllm_toy.shadow.budget import Account
from vllm_toy.trace.schema import Layer, Record, RowKey


class JobResult(NamedTuple):
    record: Record
    case: Case | None  # None for a finding that no tensors would reproduce.
    parity: dict[int, RowKey] | None = None


@dataclass(kw_only=True)
class CheckerJob(abc.ABC):
    is_asked: bool = False  # Its request asked for it, so the budget does not pay.
    request: str | None = None  # If it is of one request.

    @property
    @abc.abstractmethod
    def account(self) -> Account: ...

    @property
    @abc.abstractmethod
    def nbytes(self) -> int: ...

    @abc.abstractmethod
    def run(self) -> Iterator[JobResult]:
        """On the checker's thread."""


@dataclass(kw_only=True)
class LayerJob(CheckerJob):
    """The checks of one call of one layer."""

    layer: Layer
    phase: Literal["vision"] | DecoderPhase
    numbering: Numbering
    # Activations are [rows, heads, D].
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def account(self) -> Account:
        return self.phase

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    def _record(
        self,
        op: Op,
        finding: Finding,
        request: str | None,
        history: Literal["own", "cache"] | None = None,
    ) -> Record:
        return Record(
            layer=self.layer.name,
            kind=self.layer.kind,
            stage=op.name,
            phase=self.phase,
            finding=finding,
            first_head=self.numbering.head,
            request=request,
            history=history,
        )
