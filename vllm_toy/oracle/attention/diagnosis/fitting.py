"""The tools that fit a fault's values to an output.

`FitSample` holds the cells to fit. `fit_groups` fits continuous values by Gauss-Newton. `KeyTerms`
serves searches over keys: a row that weighs key `j` by `w_j` is off from the output `o` by `sum w_j
(v_j - o) / sum w_j`, so cumulative sums of those terms try every run of keys at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.comparison.cells import CellComparison, distance
from vllm_toy.oracle.attention.exact import chunks
from vllm_toy.oracle.attention.problem import Cells, Problem, evenly_spaced, indexable
from vllm_toy.oracle.attention.rounding.emulation import shortcut_softmax

_FEW_ROWS = 16

# Maps a value for each head, [h], to the output under those values, [h, r, Dv].
Predictor = Callable[[Tensor], Tensor]

_MAX_STEPS = 12
_MAX_STEP = 0.5
_NUDGE = 1e-6
# The descent ends once a step lowers no group's misfit by this much per cell.
_PROGRESS = 1e-3

# Values are projected to fewer channels, but no fewer than these, to stay near this many terms.
_MIN_CHANNELS = 16
_CHEAP_TERMS = 2**18
# Past this many terms, rows and heads are left out as well.
_MAX_TERMS = 2**21
_MAX_TERM_HEADS = 8
_MAX_TERM_ROWS = 12
# The misfit of a row whose weights are all zero: worse than any other.
_NO_FIT = 200.0
_LESSER_SHARE = 0.25


@dataclass(frozen=True)
class FitSample:
    """The cells of a probe to which a fault is fitted."""

    probe: CellComparison
    scope: Tensor  # [h, r]: the cells that count

    @property
    def problem(self) -> Problem:
        return self.probe.problem

    @property
    def cells(self) -> Cells:
        return self.probe.cells

    @cached_property
    def excess(self) -> Tensor:
        """The error over the tight budget, `[h, r]`, in the cells that count."""
        return (self.probe.error / self.probe.tight).where(self.scope, 0).nan_to_num(0)

    @cached_property
    def noise(self) -> Tensor:
        """The tight budget, `[h, r]`; infinite where a cell does not count."""
        return self.probe.tight.clamp(min=1e-150).where(self.scope, torch.inf)

    @cached_property
    def trimmed(self) -> "FitSample":
        """The sample without the heads and rows in which no cell counts."""
        return self.thinned(*self.scope.shape)

    @cached_property
    def few_rows(self) -> "FitSample":
        return self.thinned(len(self.cells.heads), _FEW_ROWS)

    def thinned(self, num_heads: int, num_rows: int) -> "FitSample":
        """Keep the worst heads and some rows: half of them the worst, the others evenly spaced."""
        scope = self.scope.cpu()
        excess = self.excess.cpu().where(scope, -1)
        worst_heads = excess.amax(dim=1).argsort(descending=True)
        heads = worst_heads[: min(num_heads, int(scope.any(dim=1).sum()))].sort().values

        rows = scope[heads].any(dim=0).nonzero().flatten()
        if len(rows) > num_rows:
            worst = excess[heads].amax(dim=0).topk((num_rows + 1) // 2).indices
            spread = evenly_spaced(len(rows), num_rows // 2)
            rows = torch.cat([worst, rows[spread]]).unique()
        return self.at(heads, rows)

    def at(self, heads: Tensor, rows: Tensor) -> "FitSample":
        """Keep some heads and rows, given by their ascending indices in `cells`."""
        if (len(heads), len(rows)) == self.scope.shape:
            return self
        cells = Cells(self.cells.batch, self.cells.heads[heads], self.cells.rows[rows])
        probe = replace(self.probe, cells=cells, output=self.probe.output[heads][:, rows])
        return FitSample(probe, self.scope[heads][:, rows])


def fit_one(model: Predictor, sample: FitSample, starts: Sequence[float]) -> float:
    """Fit one value that all heads share."""
    one_group = torch.zeros_like(sample.cells.heads)
    return float(fit_groups(model, sample, starts, one_group)[0])


def fit_groups(
    model: Predictor, sample: FitSample, starts: Sequence[float], groups: Tensor
) -> Tensor:
    """Fit a value for each head, `[h]`. Heads with the same number in `groups`, `[h]`, share it.

    Gauss-Newton from the best of `starts`, discounting rows that fit badly.
    """
    output = sample.probe.output
    noise = sample.noise
    same_group = (groups[:, None] == groups).to(output)

    def by_group(x: Tensor) -> Tensor:
        return same_group @ x.nan_to_num(0, 1e3).sum(dim=1)

    def misfit(predicted: Tensor) -> Tensor:
        return by_group((distance(output, predicted) / noise).square().log1p())

    options = output.new_tensor(starts)[:, None].expand(-1, len(groups))
    misfits = torch.stack([misfit(model(option)) for option in options])
    values = options[misfits.argmin(dim=0), 0]
    predicted = model(values)
    reach = torch.full_like(values, _MAX_STEP)
    num_cells = by_group(sample.scope.double())

    for _ in range(_MAX_STEPS):
        slope = (model(values + _NUDGE) - predicted) / _NUDGE
        weight = noise.maximum(distance(output, predicted)).pow(-2)
        gradient = by_group(weight * (slope * (output - predicted)).sum(-1))
        curvature = by_group(weight * slope.square().sum(-1))
        step = (gradient / curvature).nan_to_num(0).clamp(-reach, reach)

        moved = model(values + step)
        progress = misfit(predicted) - misfit(moved)
        is_better = progress > 0
        values = (values + step).where(is_better, values)
        predicted = moved.where(is_better[:, None, None], predicted)
        reach = reach.where(is_better, step.abs() / 4)
        if (progress.abs() <= _PROGRESS * num_cells).all():
            break
    return values


class KeySums(NamedTuple):
    """The weights and weighted errors of keys, summed over each of `n` sets of keys."""

    weight: Tensor  # [h, r, n]
    pull: Tensor  # [h, r, n, channels]: of weight times (value - output)

    def plus(self, other: "KeySums", times: float = 1.0) -> "KeySums":
        return KeySums(self.weight + times * other.weight, self.pull + times * other.pull)

    def times(self, factors: Tensor) -> "KeySums":
        """Weigh each set by `factors`, which broadcasts to `[h, r, n]`."""
        return KeySums(self.weight * factors, self.pull * factors[..., None])

    def total(self) -> "KeySums":
        """Sum all sets into one."""
        return KeySums(self.weight.sum(2, keepdim=True), self.pull.sum(2, keepdim=True))

    def in_pairs(self) -> "KeySums":
        """Sum sets 0 and 1, sets 2 and 3, and so on."""
        odd = self.weight.shape[2] % 2
        weight = F.pad(self.weight, (0, odd))
        pull = F.pad(self.pull, (0, 0, 0, odd))
        return KeySums(weight[:, :, ::2] + weight[:, :, 1::2], pull[:, :, ::2] + pull[:, :, 1::2])

    def up_to(self) -> "KeySums":
        """Sum each set with those before it."""
        return KeySums(self.weight.cumsum(2), self.pull.cumsum(2))

    def onward(self) -> "KeySums":
        """Sum each set with those after it."""
        return KeySums(self.weight.flip(2).cumsum(2).flip(2), self.pull.flip(2).cumsum(2).flip(2))


def finite_logits(problem: Problem, cells: Cells) -> Tensor:
    """The logits, `[h, r, S]`. A key that is not finite, as in an unused slot, counts as zeros."""
    logits = problem.empty(cells, problem.num_keys).fill_(-torch.inf)
    for chunk in chunks(problem, cells):
        logits[chunk.place].index_copy_(2, chunk.keys.to(logits.device), chunk.logits())
    return logits


def rows_that_fit(problem: Problem, num_heads: int) -> int:
    """The number of rows whose terms can be held at once."""
    return max(1, _MAX_TERMS // (num_heads * problem.num_keys * _MIN_CHANNELS))


def affordable(sample: FitSample, problem: Problem) -> FitSample:
    """The part of `sample` whose terms are quick to sum over the keys of `problem`."""
    num_heads = min(_MAX_TERM_HEADS, len(sample.cells.heads), rows_that_fit(problem, 1))
    return sample.thinned(num_heads, min(_MAX_TERM_ROWS, rows_that_fit(problem, num_heads)))


@dataclass(frozen=True)
class KeyTerms:
    """What each key adds to each row's error, on the CPU."""

    logits: Tensor  # [h, r, S]
    top: Tensor  # [h, r, 1]: the logit that has a weight of 1
    keys: KeySums  # Of each key alone.
    sink: KeySums  # With n = 1.
    noise: Tensor  # [h, r]

    @classmethod
    def of(
        cls, sample: FitSample, problem: Problem, in_full: bool = False, top: Tensor | None = None
    ) -> "KeyTerms":
        """The terms of `problem`'s keys against the sample's output.

        Values are projected to fewer channels unless `in_full`. `top` replaces each row's largest
        logit, so that the terms of two problems can be added.
        """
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
        """Sum errors `[h, r, n]` over heads into misfits `[r, n]`, discounting the large ones."""
        by_cell = (error / self.noise[..., None]).square_().log1p_().nan_to_num_(_NO_FIT, _NO_FIT)
        return by_cell.where(self.noise[..., None].isfinite(), 0).sum(dim=0)


def _projection(size: int, num_logits: int) -> Tensor:
    """A random projection, `[size, channels]`, that roughly keeps the lengths of vectors."""
    channels = max(_MIN_CHANNELS, _CHEAP_TERMS // num_logits)
    if channels >= size:
        return torch.eye(size, dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(size, channels, generator=generator, dtype=torch.float64) / channels**0.5


def is_promising(sample: FitSample, misfit: float) -> bool:
    """Whether a fit with this total misfit is worth a trial: it halves the squared errors."""
    return misfit < float((sample.excess.square() / 2).log1p().sum())


def is_lesser_copy(probe: CellComparison, excess: Tensor, key: int) -> bool:
    """Whether other keys with this one's value hold most of their weight, in the worst cell.

    A repeated token repeats its value. Rounding shifts the weight of all its copies together,
    which looks as if a lesser one were skipped or counted twice. `excess` is `[h, r]`.
    """
    chunk = probe.chunk_at(*divmod(int(excess.argmax()), len(probe.cells.rows)))
    is_key = chunk.keys == key
    if not is_key.any():
        return False
    weights = shortcut_softmax(chunk, probe.precision, None).weights[0, 0]
    is_copy = (chunk.value[0] == chunk.value[0, is_key]).all(dim=-1)
    return bool(weights[is_key] < _LESSER_SHARE * weights[is_copy].sum())
