"""What a layer adds up between its parts, and with which multipliers."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from vllm_toy.oracle.modules.case import held_in
from vllm_toy.oracle.modules.diagnosis.target import FailingPart, Fit, Target
from vllm_toy.reference.layout import last_name

_EXACT = 1e-4


class _Term(NamedTuple):
    name: str
    rows: Tensor  # [n, width]
    multiplier: float


def fits(failure: FailingPart, target: Target) -> Iterator[Fit]:
    terms = _terms(failure, target)
    for term in terms:
        change = target.factor(term.rows, target.error)
        used = term.multiplier + change
        predicted = target.expected + change * term.rows
        if abs(used) < 0.01 * abs(term.multiplier):
            yield target.fit("zeros", f"{term.name} is not added", predicted)
        else:
            condition = f"{term.name} is added {used:.4g} times, not {term.multiplier:.4g}"
            yield target.fit("gain", condition, predicted)


def _terms(failure: FailingPart, target: Target) -> list[_Term]:
    """The shortest sum of a residual and of parts' outputs that gives the right result."""
    held = {
        point: x[target.index].float()
        for point, x in held_in(failure.tensors).items()
        if point != failure.comparison.point and x.shape == failure.got.shape
    }
    branches = {f"the output of {last_name(x.module)}": held[x] for x in held if x.is_output}
    sums = []
    for residual in (held[x] for x in held if not x.is_output):
        named = branches | {"the residual": residual}
        multipliers = target.factors(list(named.values()), target.expected).tolist()
        terms = [_Term(name, named[name], x) for name, x in zip(named, multipliers, strict=True)]
        left = target.expected - sum(term.multiplier * term.rows for term in terms)
        if left.norm() <= _EXACT * target.expected.norm():
            sums.append([term for term in terms if abs(term.multiplier) > 10 * _EXACT])
    return min(sums, key=len, default=[])
