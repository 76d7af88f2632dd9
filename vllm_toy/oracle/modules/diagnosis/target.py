"""A wrong part, the rows that a fault must reproduce, and the test of whether it does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.modules.case import PartSpec
from vllm_toy.oracle.modules.judge import MIN_GROUP, PARTS
from vllm_toy.oracle.modules.replay import Comparison
from vllm_toy.oracle.modules.row_errors import RowErrors
from vllm_toy.reference.model import ReferenceModel


@dataclass(frozen=True)
class FailingPart:
    """A part that is wrong on one request."""

    reference: ReferenceModel
    spec: PartSpec
    tensors: Mapping[str, Tensor]  # The case's.
    comparison: Comparison
    errors: RowErrors  # Those of the comparison that were judged.
    wrong: Tensor  # A mask over `errors`.
    may_rerun: bool  # Whether causes that cost further runs of the reference are worth trying.

    @property
    def got(self) -> Tensor:
        """The device's result in all the comparison's rows, `[rows, width]`."""
        return self.comparison.got

    @property
    def is_everywhere(self) -> bool:
        return bool((self.wrong | self.errors.is_tied).all())

    def setting(self, name: str) -> float | None:
        """A number in the text model's configuration."""
        value = getattr(self.reference.model.config.get_text_config(), name, None)
        return float(value) if isinstance(value, int | float) else None


_MAX_ROWS = 96
_MEDIAN_LIMIT = 2.0  # In multiples of the noise.
# Of the error, a fault may leave this share. Rows that are barely wrong fit anything otherwise.
_MOST_LEFT = 0.8
_TINY = torch.finfo(torch.float32).tiny


class Fit(NamedTuple):
    cause: str
    condition: str  # Completes "Cause: ...".
    misfit: float  # The median row's remaining error, over its noise.
    holds: bool  # It brings the rows within noise.
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Target:
    """The clearest of the wrong rows. `got` and `expected` are `[n, width]`."""

    index: Tensor  # [n]: their places among the comparison's rows
    got: Tensor
    expected: Tensor
    noise: Tensor  # [n]

    @classmethod
    def of(cls, failure: FailingPart) -> "Target":
        rows = failure.errors
        comparison = failure.comparison
        untied = failure.wrong & ~rows.is_tied
        suspects = untied if untied.any() else failure.wrong
        # A group that is wrong as a whole can hold a few sound rows, which no fault would fit.
        clear = suspects & (rows.ratio() > _MEDIAN_LIMIT)
        chosen = (clear if 2 * clear.sum() > suspects.sum() else suspects).nonzero().flatten()
        chosen = chosen[:: math.ceil(len(chosen) / _MAX_ROWS)]
        index = torch.searchsorted(comparison.positions, rows.position[chosen])
        noise = (rows.error / rows.ratio()).nan_to_num(0.0, 0.0).maximum(rows.noise)
        columns = comparison.view.measured
        got = failure.got[index, columns]
        return cls(index, got, comparison.expected[index, columns], noise[chosen])

    def __getitem__(self, which: Tensor | slice) -> "Target":
        return Target(self.index[which], self.got[which], self.expected[which], self.noise[which])

    @property
    def error(self) -> Tensor:
        return self.got - self.expected

    @property
    def has_many_rows(self) -> bool:
        """Enough to fit a value for each channel."""
        return len(self.got) >= MIN_GROUP

    def fit(
        self, cause: str, condition: str, predicted: Tensor, noise: Tensor | None = None
    ) -> Fit:
        """Test a fault that gives `predicted`. `noise` is that of `predicted`, if measured."""
        growth = predicted.norm(dim=1) / self.expected.norm(dim=1).clamp(min=_TINY)
        budget = (self.noise * growth).clamp(min=_TINY)
        if noise is not None:
            budget = budget.maximum(noise)
        left = (self.got - predicted).norm(dim=1)
        ratio = (left / budget).nan_to_num(math.inf, math.inf)
        misfit = float(ratio.median())
        is_within_noise = misfit <= _MEDIAN_LIMIT and ratio.max() <= PARTS.row
        is_better = (left / self.error.norm(dim=1)).median() <= _MOST_LEFT
        return Fit(cause, condition, misfit, bool(is_within_noise and is_better))

    def factors(self, terms: Sequence[Tensor], total: Tensor) -> Tensor:
        """The multiples of `terms` that come closest to `total`, with each row in its noise."""
        weights = 1 / self.noise.double().clamp(min=_TINY)[:, None]
        columns = torch.stack([(term * weights).flatten() for term in terms], dim=1)
        return least_squares(columns, (total * weights).flatten()).float()

    def factor(self, term: Tensor, total: Tensor) -> float:
        return float(self.factors([term], total)[0])


def least_squares(columns: Tensor, total: Tensor) -> Tensor:
    """Return the `[..., k]` multiples of `columns`, `[..., m, k]`, that come closest to `total`."""
    columns = columns.double().nan_to_num(0.0, 0.0, 0.0)
    moments = columns.mT @ total.double().nan_to_num(0.0, 0.0, 0.0)[..., None]
    return (torch.linalg.pinv(columns.mT @ columns, hermitian=True) @ moments)[..., 0]


def projection(x: Tensor, onto: Tensor, dim: int) -> Tensor:
    """The multiple of `onto` that comes closest to `x`, along `dim`, which is kept."""
    size = onto.square().sum(dim, keepdim=True).clamp(min=_TINY)
    return (x * onto).sum(dim, keepdim=True) / size


def likeness(x: Tensor, y: Tensor) -> float:
    """The cosine between the median pair of rows."""
    tiny = torch.finfo(torch.float64).tiny
    return float(torch.cosine_similarity(x.double(), y.double(), eps=tiny**0.25).median())


def is_about(value: float, wanted: float) -> bool:
    """Within what a constant in bfloat16, and a fit, can tell apart."""
    return math.isclose(value, wanted, rel_tol=0.008)
