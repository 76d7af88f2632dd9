"""Fits one value to all heads, or one to each group of heads."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.errors import distance
from vllm_toy.oracle.attention.diagnosis.fits.sample import FitSample

# Maps a value for each head, [h], to the output under those values, [h, r, Dv].
Predictor = Callable[[Tensor], Tensor]

_MAX_STEPS = 12
_MAX_STEP = 0.5
_NUDGE = 1e-6
# The descent ends once a step lowers no group's misfit by this much per cell.
_PROGRESS = 1e-3


def fit_one(model: Predictor, sample: FitSample, starts: Sequence[float]) -> float:
    one_group = torch.zeros_like(sample.cells.heads)
    return float(fit_groups(model, sample, starts, one_group)[0])


def fit_groups(
    model: Predictor, sample: FitSample, starts: Sequence[float], groups: Tensor
) -> Tensor:
    """Return a value for each head, `[h]`. Heads with one number in `groups`, `[h]`, share it.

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
