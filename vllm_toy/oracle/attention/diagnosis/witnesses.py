"""Bounds how much of a shortcut a kernel takes, from cells that the shortcut would hurt.

A witness's error over its sensitivity estimates the shortcut's level. Other roundings only add
to that, so the estimate is too high unless the witnesses were lucky. The fewer they are, the
more luck is allowed for.
"""

import math

import torch
from torch import Tensor

_MAX_PEERS = 48
# Among this many witnesses, the worst third may share the fault.
_TRIMMED_COUNTS = (6, 12, 24, 48)
# A quantile says less than a mean of as many.
_TRIMMED_WORTH = 0.8


def deviations(chance: float) -> float:
    """The standard deviations that a normal error exceeds with less than this chance."""
    return math.sqrt(-2 * math.log(chance))


def highest_level(
    error: Tensor, size: Tensor, freedom: Tensor, tight: Tensor, chance: float
) -> Tensor:
    """The most, `[K]`, of each of K shortcuts that `n` witnesses leave possible.

    `size` and `freedom` are their `[n, K]` sensitivities, `error` is `[n, K or 1]`, and `tight`,
    `[n]`, their budgets. The result is infinite where no witness is sensitive.
    """
    if not len(size):
        return size.new_full(size.shape[1:], torch.inf)
    # Chosen by sensitivity: choosing by error would pick a coarse kernel's lucky cells.
    best = (size / tight[:, None]).topk(min(_MAX_PEERS, len(size)), dim=0).indices
    levels = (error / size).nan_to_num(torch.inf, torch.inf).gather(0, best)
    freedom = freedom.gather(0, best)
    total = freedom.cumsum(dim=0)
    means = ((freedom * levels.square()).cumsum(dim=0) / total).sqrt()
    bounds = [(means * _small_sample_factor(total, chance)).amin(dim=0)]
    for count in {min(count, len(best)) for count in _TRIMMED_COUNTS}:
        if count >= _TRIMMED_COUNTS[0]:
            kept = count - count // 3
            worth = _TRIMMED_WORTH * total[count - 1] * kept / count
            bounds.append(
                levels[:count].kthvalue(kept, dim=0).values * _small_sample_factor(worth, chance)
            )
    # An error of exactly zero is a case without rounding, which says nothing.
    stacked = torch.stack(bounds)
    return stacked.where(stacked > 0, torch.inf).amin(dim=0)


def _small_sample_factor(freedom: Tensor, chance: float) -> Tensor:
    """Student's t over the normal deviation, at the same tail."""
    square = deviations(chance) ** 2
    return (freedom * (square / freedom).expm1() / square).sqrt()
