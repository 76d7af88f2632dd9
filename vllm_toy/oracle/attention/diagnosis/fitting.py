"""Candidate faults with a parameter that is fitted to the output."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import Comparison
from vllm_toy.oracle.attention.comparison.errors import best_gain, distance, error_after_gain
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.exact.blocks import blocks

# Logarithms of the factors on the scale from which the best starts the fit.
_STARTS = (0.0, -5.0, -4.0, -3.0, -2.0, -1.0, 1.0, 2.0, 3.0, 4.0, 5.0)
_MAX_STEPS = 12
_NUDGE = 1e-6


class _ScaleFit(NamedTuple):
    log_factor: float
    expected: Tensor  # [cells in scope, Dv] at about that scale


def fit_scale(probe: Comparison, scope: Tensor) -> Fault | None:
    """Fit the scale to the cells in `scope`, `[h, r]`."""
    problem = probe.problem
    if not problem.scale or not probe.output[scope].isfinite().all():
        return None
    fit = _best_scale(probe, scope)
    if fit is None or _rounding_explains(fit, probe, scope):
        return None
    scale = problem.scale * math.exp(fit.log_factor)
    condition = _describe_scale(abs(scale), abs(problem.scale), problem.head_size)
    return Fault("scale", condition, replace(problem, scale=scale), min_cells=8)


def _best_scale(probe: Comparison, scope: Tensor) -> _ScaleFit | None:
    """Gauss-Newton on the scale's logarithm, discounting rows that fit badly."""
    parts = list(blocks(probe.problem, probe.cells))
    output = probe.output[scope]
    noise = probe.coarse[scope]

    def predict(log_factor: float) -> Tensor:
        expected = torch.empty_like(probe.output)
        for block in parts:
            scaled = replace(block, scale=block.scale * math.exp(log_factor))
            expected[block.place] = scaled.softmax().output
        return expected[scope]

    def misfit(log_factor: float) -> float:
        ratio = distance(output, predict(log_factor)) / noise
        return float(ratio.square().log1p().nansum())

    log_factor = min(_STARTS, key=misfit)
    for _ in range(_MAX_STEPS):
        expected = predict(log_factor)
        slope = (predict(log_factor + _NUDGE) - expected) / _NUDGE
        uncertainty = noise.maximum(distance(output, expected))
        weight = uncertainty.pow(-2).nan_to_num_(0, 0)[:, None]
        gradient = (weight * slope * (output - expected)).sum()
        curvature = (weight * slope.square()).sum()
        step = float(gradient / curvature)
        if not math.isfinite(step):
            return None
        log_factor += max(-0.5, min(0.5, step))
        if abs(step) < 1e-3 * abs(log_factor) and abs(step) < probe.precision.roundoff:
            break
    return _ScaleFit(log_factor, expected)


def _rounding_explains(fit: _ScaleFit, probe: Comparison, scope: Tensor) -> bool:
    # Rounding the constant, or truncating the logits, shifts the scale too. A kernel that
    # truncates everything shifts it further, and gives itself away by shrinking its output.
    u = probe.precision.result.roundoff
    gain = _median_gain(probe.output[scope], fit.expected)
    truncates = fit.log_factor < 0 and gain < 1 - u / 2
    allowed = 4 * u if truncates else 2 * u
    if abs(fit.log_factor) < allowed:
        return True
    # Beside sinks, a scale can merely shrink rows a little, and so can truncation.
    exact = probe.expected[scope]
    shift = distance(fit.expected, exact)
    turn = error_after_gain(fit.expected, exact, log_gain=torch.tensor(1.0))
    merely_rescales = turn.norm() < shift.norm() / 2
    return bool(merely_rescales and (shift < 4 * u * exact.norm(dim=-1)).all())


def _describe_scale(fitted: float, intended: float, head_size: int) -> str:
    text = f"the scale is {fitted:.4g}, not {intended:.4g}"
    padded = round(fitted**-2)
    if abs(fitted - 1) < 0.005:
        return f"{text} (no scaling at all)"
    if abs(fitted * head_size**0.5 - 1) < 0.005:
        return f"{text} (the default for head size {head_size})"
    if padded > head_size and padded % 16 == 0 and abs(fitted * padded**0.5 - 1) < 0.002:
        return f"{text} (the default for a head padded to {padded})"
    return text


def _median_gain(output: Tensor, expected: Tensor) -> float:
    return float(best_gain(output, expected).nanmedian())


def fit_gain(probe: Comparison, scope: Tensor) -> Fault | None:
    """Fit one factor on the whole output. No named cause does that, but it is still a fault."""
    gain = _median_gain(probe.output[scope], probe.expected[scope])
    if not math.isfinite(gain) or gain == 0:
        return None
    # Rounded statistics give all rows one factor only through the running sum, or if the rows
    # have the same statistics.
    u = probe.precision.result.roundoff
    log_sum = probe.log_sum[scope]
    allowed = probe.exposure.log_gain[scope]
    if log_sum.max() - log_sum.min() > 8 * u * log_sum.abs().max():
        allowed = allowed - 2 * u * log_sum.abs()
    if gain > 0 and abs(math.log(gain)) < allowed.max() + u:
        return None
    scaled = replace(probe.problem, value=probe.problem.value.float() * gain)
    return Fault("unexplained", f"the output is multiplied by {gain:.4g}", scaled, min_cells=8)


def fit_kv_heads(probe: Comparison) -> Fault | None:
    """Give each query head the KV head that suits its output best."""
    problem = probe.problem
    if problem.num_kv_heads == 1:
        return None
    last_rows = probe.at_rows(torch.arange(len(probe.cells.rows))[-4:])
    errors = []  # For each KV head, the error of each query head, [h].
    for kv_head in range(problem.num_kv_heads):
        all_on_it = replace(problem, kv_heads=torch.full_like(problem.kv_heads, kv_head))
        errors.append(last_rows.against(all_on_it).error.sum(dim=1))
    heads = probe.cells.heads
    kv_heads = problem.kv_heads.clone()
    kv_heads[heads] = torch.stack(errors).argmin(dim=0).cpu()

    moved = heads[kv_heads[heads] != problem.kv_heads[heads]].tolist()
    if not moved:
        return None
    head = problem.numbering.head + moved[0]
    used = problem.numbering.kv_head + int(kv_heads[moved[0]])
    meant = problem.numbering.kv_head + int(problem.kv_heads[moved[0]])
    condition = f"query head {head} uses KV head {used}, not {meant}"
    if len(moved) > 1:
        condition += ", and other heads are mixed up too"
    return Fault("gqa_order", condition, replace(problem, kv_heads=kv_heads))
