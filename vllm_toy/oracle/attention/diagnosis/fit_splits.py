"""Fits a split-KV kernel that merges its partial results with the wrong weights."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.fitting import (
    FitSample,
    KeySums,
    KeyTerms,
    affordable,
    finite_logits,
    fit_one,
    is_promising,
)
from vllm_toy.oracle.attention.exact import chunks
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.attention.visibility import with_bias
from vllm_toy.oracle.causes import Fault
from vllm_toy.oracle.finding import Location
from vllm_toy.oracle.wording import run_of_keys

_LOG2_E = 1 / math.log(2)
# What a merge may multiply each part's log-sum-exp by, in place of 1.
_KNOWN_FACTORS = {
    _LOG2_E: "as when a base-2 log-sum-exp is read as natural",
    1 / _LOG2_E: "as when a natural log-sum-exp is read as base 2",
    0.0: "which is a plain mean",
}
_TILES = (16, 32, 64, 128, 256, 512, 1024, 2048)
_NUM_SPLITS = (2, 3, 4, 5, 6, 7, 8, 16, 32)
_MAX_PARTS = 64
# With fewer channels, a weight for each cell would explain too much of anything.
_MIN_VALUE_SIZE = 16


class _KeySplit(NamedTuple):
    """A division of the keys into consecutive parts."""

    words: str
    part_of: Tensor  # [S]: the part that each key belongs to

    @classmethod
    def at(cls, cut: int, num_keys: int) -> "_KeySplit":
        words = f"{run_of_keys(0, cut)} and {run_of_keys(cut, num_keys)}"
        return cls(words, (torch.arange(num_keys) >= cut).long())

    @classmethod
    def every(cls, size: int, num_keys: int) -> "_KeySplit":
        return cls(f"runs of {size} keys", torch.arange(num_keys) // size)

    def sums(self, x: Tensor) -> Tensor:
        """Sum `[h, r, S, ...]` over each part's keys, to `[h, r, parts, ...]`."""
        shape = (*x.shape[:2], int(self.part_of[-1]) + 1, *x.shape[3:])
        return x.new_zeros(shape).index_add_(2, self.part_of.to(x.device), x)

    def tops(self, logits: Tensor) -> Tensor:
        """Each part's largest logit, `[h, r, parts]`, or 0 if it is hidden."""
        index = self.part_of.to(logits.device).expand_as(logits)
        lowest = logits.new_full((*logits.shape[:2], int(self.part_of[-1]) + 1), -torch.inf)
        return lowest.scatter_reduce_(2, index, logits, "amax").nan_to_num_(neginf=0)

    def log_sums(self, logits: Tensor) -> Tensor:
        """Each part's log-sum-exp, `[h, r, parts]`, or 0 if it is hidden."""
        tops = self.tops(logits)
        sums = self.sums((logits - tops[..., self.part_of]).exp())
        return sums.clamp_(min=1).log_() + tops


class _MergeRule(NamedTuple):
    """A wrong merge, in which a part's log weight is off by a value times one of its statistics."""

    statistic: Callable[[_KeySplit, Tensor], Tensor]  # Of logits [h, r, S]: [h, r, parts].
    starts: tuple[float, ...]
    describe: Callable[[float], str]


def _describe_log_sum(value: float) -> str:
    factor = 1 + value
    known = [words for near, words in _KNOWN_FACTORS.items() if abs(factor - near) < 0.02]
    return ", ".join([f"are weighted by exp({factor:.2f} * lse), not exp(lse)", *known])


def _describe_top(value: float) -> str:
    words = f"have weights that are off by exp({value:.2f} * their largest logit)"
    return (
        f"{words}, as when they are not rescaled to one maximum" if abs(value + 1) < 0.02 else words
    )


_BY_LOG_SUM = _MergeRule(
    _KeySplit.log_sums, (*(f - 1 for f in _KNOWN_FACTORS), 1.0, -2.0), _describe_log_sum
)
_MERGE_RULES = (_BY_LOG_SUM, _MergeRule(_KeySplit.tops, (-1.0,), _describe_top))


def fit_split_merge(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit the split, and a merge whose weights follow one of `_MERGE_RULES`."""
    problem = sample.problem
    if problem.num_keys < 4:
        return
    few = affordable(sample, problem)
    terms = KeyTerms.of(few, problem)
    cuts = _Cuts(terms)
    best_cuts = [cuts.best(cuts.shares_by_log_sum(factor)) for factor in _KNOWN_FACTORS]
    free_cut = cuts.best(cuts.free_shares())
    splits = [_KeySplit.at(cut, problem.num_keys) for cut in dict.fromkeys([*best_cuts, free_cut])]
    splits += _even_splits(problem.num_keys)

    fits = []
    for split in splits:
        parts = KeySums(split.sums(terms.keys.weight), split.sums(terms.keys.pull))
        for rule in _MERGE_RULES:
            statistic = rule.statistic(split, terms.logits)
            for value in rule.starts:
                misfit = terms.misfit(parts.times((value * statistic).exp()).total())
                fits.append((float(misfit.sum()), split, rule))
    lowest, split, rule = min(fits, key=lambda fit: fit[0])
    if is_promising(few, lowest):
        yield _fit_merge_rule(few, split, rule)


def fit_known_merge(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit two parts with a known factor on their log-sum-exps. A free factor mimics any cut."""
    problem = sample.problem
    if problem.num_keys < 4:
        return
    few = affordable(sample, problem)
    cuts = _Cuts(KeyTerms.of(few, problem))
    for factor in _KNOWN_FACTORS:
        misfit = cuts.misfit(cuts.shares_by_log_sum(factor))
        if is_promising(few, float(misfit.min())):
            split = _KeySplit.at(int(misfit.argmin()) + 1, problem.num_keys)
            yield _following(problem, split, _BY_LOG_SUM, factor - 1)


def fit_any_merge(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit two parts that are merged with any weights."""
    problem = sample.problem
    if problem.num_keys < 4 or problem.value_size < _MIN_VALUE_SIZE:
        return
    few = affordable(sample, problem)
    cuts = _Cuts(KeyTerms.of(few, problem))
    misfit = cuts.misfit(cuts.free_shares())
    if is_promising(few, float(misfit.min())):
        yield _with_any_weights(sample, _KeySplit.at(int(misfit.argmin()) + 1, problem.num_keys))


def _even_splits(num_keys: int) -> list[_KeySplit]:
    sizes = [*_TILES, *(math.ceil(num_keys / count) for count in _NUM_SPLITS)]
    usable = [size for size in sizes if max(4, num_keys / _MAX_PARTS) <= size < num_keys]
    return [_KeySplit.every(size, num_keys) for size in dict.fromkeys(usable)]


class _Cuts:
    """Every way to cut the keys in two. Tensors are `[h, r, S - 1]`, for cuts from 1 on."""

    def __init__(self, terms: KeyTerms) -> None:
        self._terms = terms
        before = terms.keys.up_to()
        after = terms.keys.onward()
        weight_before = before.weight[:, :, :-1]
        weight_after = after.weight[:, :, 1:]
        # Each part's own result, less the output.
        first = (before.pull[:, :, :-1] / weight_before[..., None]).nan_to_num_(0)
        second = (after.pull[:, :, 1:] / weight_after[..., None]).nan_to_num_(0)
        self._log_odds = (weight_before.log() - weight_after.log()).nan_to_num_(0, 1e9, -1e9)
        self._first_square = first.square().sum(-1)
        self._second_square = second.square().sum(-1)
        self._product = (first * second).sum(-1)

    def shares_by_log_sum(self, factor: float) -> Tensor:
        """The first part's share of the result."""
        return self._unless_hidden((factor * self._log_odds).sigmoid())

    def free_shares(self) -> Tensor:
        apart = self._first_square - 2 * self._product + self._second_square
        shares = (self._second_square - self._product) / apart
        return self._unless_hidden(shares.nan_to_num(0).clamp(0, 1))

    def _unless_hidden(self, shares: Tensor) -> Tensor:
        return shares.where(self._log_odds.abs() < 1e9, self._log_odds.sigmoid())

    def misfit(self, shares: Tensor) -> Tensor:
        """Return what is left of the error at each of the `S - 1` cuts, given these shares."""
        rest = 1 - shares
        squares = shares.square() * self._first_square + rest.square() * self._second_square
        squares += 2 * shares * rest * self._product
        return self._terms.misfit_of(squares.clamp_(min=0).sqrt_()).sum(dim=0)

    def best(self, shares: Tensor) -> int:
        return int(self.misfit(shares).argmin()) + 1


def _statistic_by_key(problem: Problem, cells: Cells, split: _KeySplit, rule: _MergeRule) -> Tensor:
    """The rule's statistic of each key's part, `[h, r, S]`."""
    return rule.statistic(split, finite_logits(problem, cells))[..., split.part_of]


def _fit_merge_rule(sample: FitSample, split: _KeySplit, rule: _MergeRule) -> Fault[Problem]:
    problem = sample.problem
    parts = list(chunks(problem, sample.cells))
    statistic = _statistic_by_key(problem, sample.cells, split, rule)

    def model(values: Tensor) -> Tensor:
        bias = values[:, None, None] * statistic
        expected = torch.empty_like(sample.probe.output)
        for chunk in parts:
            logits = chunk.logits() + bias[chunk.place][..., chunk.keys]
            expected[chunk.place] = chunk.softmax(logits).output
        return expected

    return _following(problem, split, rule, fit_one(model, sample, rule.starts))


def _following(
    problem: Problem, split: _KeySplit, rule: _MergeRule, value: float
) -> Fault[Problem]:
    def bias(cells: Cells, keys: Tensor) -> Tensor:
        return value * _statistic_by_key(problem, cells, split, rule)[..., keys]

    faulty = with_bias(problem, bias)
    condition = f"partial results over {split.words} {rule.describe(value)}"
    return Fault("split_merge", condition, faulty, min_cells=None, num_fitted=2)


def _with_any_weights(sample: FitSample, split: _KeySplit) -> Fault[Problem]:
    """The fault of merging two parts, in each cell, by the weights that suit its output."""
    problem = sample.problem
    cells = sample.cells

    def alone(part: int) -> Problem:
        return with_bias(problem, lambda _, keys: (split.part_of[keys] == part).double().log())

    first = sample.probe.against(alone(0))
    second = sample.probe.against(alone(1))
    apart = first.expected - second.expected
    shares = ((sample.probe.output - second.expected) * apart).sum(-1) / apart.square().sum(-1)
    shares = shares.nan_to_num(0.5).clamp(1e-12, 1 - 1e-12)
    log_odds = first.log_sum - second.log_sum
    has_both = first.checkable & second.checkable
    shift = F.pad((shares.logit() - log_odds).where(has_both, 0)[..., None], (0, 1))  # [h, r, 2]

    def bias(wanted: Cells, keys: Tensor) -> Tensor:
        heads = (wanted.heads[:, None] == cells.heads).byte().argmax(dim=1)
        rows = torch.searchsorted(cells.rows, wanted.rows)
        return shift[heads][:, rows][..., split.part_of[keys]]

    head, row = divmod(int(sample.excess.argmax()), len(cells.rows))
    place = problem.numbering.locate(
        Location(cells.batch, int(cells.heads[head]), int(cells.rows[row]))
    )
    condition = (
        f"partial results over {split.words} are merged with the wrong weights: in head "
        f"{place.head}, row {place.row}, the first has {float(shares[head, row]):.3g}, "
        f"not {float(log_odds[head, row].sigmoid()):.3g}"
    )
    num_fitted = 2 + int((has_both & sample.scope).sum())
    faulty = with_bias(problem, bias)
    return Fault("split_merge", condition, faulty, min_cells=None, num_fitted=num_fitted)
