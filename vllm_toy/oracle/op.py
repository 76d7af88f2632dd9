"""The interface of an op: how one kind of call is specified, judged and shrunk."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import Spec, as_keywords
from vllm_toy.oracle.finding import Finding, Location, Numbering

# Called with the number of (head, row) cells that are done, and their total.
Progress = Callable[[int, int], None]


class Op(abc.ABC, Generic[Spec]):
    """One kind of call that can be checked, such as attention. `registry.OPS` lists them."""

    name: str  # The op's key in the registry.
    # A frozen dataclass. A case file keeps its tensors as tensors, and its other fields as JSON.
    spec_type: type[Spec]

    @abc.abstractmethod
    def judge(self, case: "Case[Spec]", progress: Progress | None) -> Finding: ...

    def cuts(self, case: "Case[Spec]", worst: Location) -> Iterator["Case[Spec]"]:
        """Yield smaller cases around `worst`, smallest first. `worst` is local to the case."""
        return iter(())

    def case_format(self, spec: Spec) -> int:
        """The oldest case format whose readers either understand this spec or refuse it."""
        return 1

    def parity_tensors(self, case: "Case[Spec]", rows: Sequence[int]) -> dict[str, Tensor]:
        """The tensors that `vllm-toy diff` compares for these rows."""
        return {name: x[list(rows)] for name, x in case.tensors.items()}


@dataclass(frozen=True)
class Case(Generic[Spec]):
    """One call: its inputs and outputs, and a spec of what it was meant to compute."""

    op: Op[Spec]
    tensors: Mapping[str, Tensor]  # May hold more than the op needs, for people to look at.
    spec: Spec
    # Set where the tensors are slices of a model's. Otherwise findings come with advice.
    numbering: Numbering | None = None

    def judge(self, progress: Progress | None = None) -> Finding:
        return self.op.judge(self, progress)

    def pick(self, *names: str) -> list[Tensor]:
        for name in names:
            if name not in self.tensors:
                raise InputError(f"the case has no tensor called {name!r}")
        return [self.tensors[name] for name in names]

    @property
    def stored_tensors(self) -> dict[str, Tensor]:
        """The tensors that a case file holds: the call's, and those in its spec."""
        in_spec = {name: x for name, x in as_keywords(self.spec).items() if isinstance(x, Tensor)}
        return {**self.tensors, **in_spec}

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.stored_tensors.values())

    def shrunk(self, finding: Finding) -> "Case[Spec]":
        """The smallest cut with the same verdict and cause, or failing that the case itself."""
        if finding.worst is None or self.numbering is None:
            return self
        head = finding.worst.head - self.numbering.head
        row = finding.worst.row - self.numbering.row
        for cut in self.op.cuts(self, Location(finding.worst.batch, head, row)):
            again = cut.judge()
            if again.verdict == finding.verdict and again.causes[:1] == finding.causes[:1]:
                return cut
        return self


def runs_around(row: int, num_rows: int) -> list[slice]:
    """Slices of 1, 16 and 64 rows that contain `row`, for an op's cuts."""
    runs = []
    for length in (1, 16, 64):
        start = max(0, min(row - length // 2, num_rows - length))
        runs.append(slice(start, min(num_rows, start + length)))
    return runs
