"""What each key adds to a row's error. Sums of these terms try every run of keys at once.

If a row weighs key `j` by `w_j`, it is off from the output `o` by `sum w_j (v_j - o) / sum w_j`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.diagnosis.fits.sample import FitSample
from vllm_toy.oracle.attention.exact.blocks import chunks
from vllm_toy.oracle.attention.problem import Cells, Problem, indexable

# Values are projected to fewer channels, but no fewer than these, to stay near this many terms.
_MIN_CHANNELS = 16
_CHEAP_TERMS = 2**18
# Past this many, rows and heads are left out as well.
_MAX_TERMS = 2**21
_MAX_TERM_HEADS = 8
_MAX_TERM_ROWS = 12
# The misfit of a row whose weights are all zero: worse than any other.
_NO_FIT = 200.0


class KeySums(NamedTuple):
    """Sums over `n` sets of keys."""

    weight: Tensor  # [h, r, n]
    pull: Tensor  # [h, r, n, channels]: of weight times (value - output)

    def plus(self, other: "KeySums", times: float = 1.0) -> "KeySums":
        return KeySums(self.weight + times * other.weight, self.pull + times * other.pull)

    def times(self, factors: Tensor) -> "KeySums":
        """`factors` broadcasts to `[h, r, n]`."""
        return KeySums(self.weight * factors, self.pull * factors[..., None])

    def total(self) -> "KeySums":
        return KeySums(self.weight.sum(2, keepdim=True), self.pull.sum(2, keepdim=True))

    def in_pairs(self) -> "KeySums":
        """Over sets 0 and 1, sets 2 and 3, and so on."""
        odd = self.weight.shape[2] % 2
        weight = F.pad(self.weight, (0, odd))
        pull = F.pad(self.pull, (0, 0, 0, odd))
        return KeySums(weight[:, :, ::2] + weight[:, :, 1::2], pull[:, :, ::2] + pull[:, :, 1::2])

    def up_to(self) -> "KeySums":
        """Over each set and those before it."""
        return KeySums(self.weight.cumsum(2), self.pull.cumsum(2))

    def onward(self) -> "KeySums":
        """Over each set and those after it."""
        return KeySums(self.weight.flip(2).cumsum(2).flip(2), self.pull.flip(2).cumsum(2).flip(2))


def finite_logits(problem: Problem, cells: Cells) -> Tensor:
    """`[h, r, S]`. A key or value that is not finite counts as zeros: unused slots hold such."""
    logits = problem.empty(cells, problem.num_keys).fill_(-torch.inf)
    for chunk in chunks(problem, cells):
        logits[chunk.place].index_copy_(2, chunk.keys.to(logits.device), chunk.logits())
    return logits


def rows_that_fit(problem: Problem, num_heads: int) -> int:
    """For how many rows the terms can be held at once."""
    return max(1, _MAX_TERMS // (num_heads * problem.num_keys * _MIN_CHANNELS))


def affordable(sample: FitSample, problem: Problem) -> FitSample:
    """The part of `sample` whose terms are quick to sum over the keys of `problem`."""
    num_heads = min(_MAX_TERM_HEADS, len(sample.cells.heads), rows_that_fit(problem, 1))
    return sample.thinned(num_heads, min(_MAX_TERM_ROWS, rows_that_fit(problem, num_heads)))


@dataclass(frozen=True)
class KeyTerms:
    """On the CPU."""

    logits: Tensor  # [h, r, S]
    top: Tensor  # [h, r, 1]: the logit that has a weight of 1
    keys: KeySums  # Of each key alone.
    sink: KeySums  # With n = 1.
    noise: Tensor  # [h, r]

    @classmethod
    def of(
        cls, sample: FitSample, problem: Problem, in_full: bool = False, top: Tensor | None = None
    ) -> "KeyTerms":
        """The terms of `problem`'s keys against the sample's output; `in_full`, unprojected."""
        cells = sample.cells
        logits = finite_logits(problem, cells).cpu()
        if top is None:
            top = logits.amax(dim=-1, keepdim=True).nan_to_num(neginf=0)
        weights = (logits - top).clamp_(max=300).exp_()

        projection = _projection(problem.value_size, 1 if in_full else logits.numel())
        by_kv_head = indexable(problem.value[cells.batch])
        values = [
            by_kv_head[head].cpu().double() for head in problem.kv_heads[cells.heads].tolist()
        ]
        value = torch.stack([x.nan_to_num(0, 0, 0) @ projection for x in values])[:, None]
        output = (sample.probe.output.cpu().nan_to_num(0, 0, 0) @ projection)[:, :, None]

        sink = torch.zeros_like(top)
        if problem.sinks is not None:
            sink = (problem.sinks[cells.heads, None, None].cpu() - top).clamp(max=300).exp()
        return cls(
            logits=logits,
            top=top,
            keys=KeySums(weights, (value - output).mul_(weights[..., None])),
            sink=KeySums(sink, -output * sink[..., None]),
            noise=sample.noise.cpu(),
        )

    def misfit(self, sums: KeySums) -> Tensor:
        """How badly each row, `[r, n]`, fits if it sees each of the `n` sets, and the sink."""
        if self.sink.weight.any():
            sums = sums.plus(self.sink)
        return self.misfit_of(vector_norm(sums.pull, dim=-1) / sums.weight.abs())

    def misfit_of(self, error: Tensor) -> Tensor:
        """`[r, n]` from errors `[h, r, n]`. Cells that fit badly are discounted."""
        by_cell = (error / self.noise[..., None]).square_().log1p_().nan_to_num_(_NO_FIT, _NO_FIT)
        return by_cell.where(self.noise[..., None].isfinite(), 0).sum(dim=0)


def _projection(size: int, num_logits: int) -> Tensor:
    """`[size, channels]`. It keeps the lengths of vectors, roughly."""
    channels = max(_MIN_CHANNELS, _CHEAP_TERMS // num_logits)
    if channels >= size:
        return torch.eye(size, dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(size, channels, generator=generator, dtype=torch.float64) / channels**0.5


def is_promising(sample: FitSample, misfit: float) -> bool:
    """Whether a fit with this total misfit is worth a trial: it halves the squared errors."""
    return misfit < float((sample.excess.square() / 2).log1p().sum())
