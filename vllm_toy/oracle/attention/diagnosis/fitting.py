"""Candidate faults with a parameter that is fitted to the output."""

import dataclasses
import math

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import Comparison, distance
from vllm_toy.oracle.attention.diagnosis.faults import Fault, other_kv_heads
from vllm_toy.oracle.attention.exact.blocks import blocks
from vllm_toy.oracle.attention.rounding.tight_budget import error_after_gain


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


def fit_scale(probe: Comparison, scope: Tensor) -> Fault | None:
    """Fit the scale to the cells in `scope`, `[h, r]`."""
    problem, output = probe.problem, probe.output[scope]
    if not problem.scale or not output.isfinite().all():
        return None
    parts = list(blocks(problem, probe.cells))
    noise = probe.coarse[scope]

    def predict(log_factor: float) -> Tensor:
        expected = torch.empty_like(probe.output)
        for block in parts:
            scaled = dataclasses.replace(block, scale=block.scale * math.exp(log_factor))
            expected[block.place] = scaled.softmax().output
        return expected[scope]

    def misfit(log_factor: float) -> float:
        return float((distance(output, predict(log_factor)) / noise).square().log1p().nansum())

    log_factor = min((0.0, *(step / 2 for step in range(-10, 11, 2) if step)), key=misfit)
    for _ in range(12):  # Gauss-Newton, discounting rows that fit badly.
        expected = predict(log_factor)
        slope = (predict(log_factor + 1e-6) - expected) / 1e-6
        weight = noise.maximum(distance(output, expected)).pow(-2).nan_to_num_(0, 0)[:, None]
        step = float((weight * slope * (output - expected)).sum() / (weight * slope.square()).sum())
        if not math.isfinite(step):
            return None
        log_factor += max(-0.5, min(0.5, step))
        if abs(step) < 1e-3 * abs(log_factor) and abs(step) < probe.arithmetic.precision.roundoff:
            break

    # Rounding the constant, or truncating the logits, shifts the scale too. A kernel that
    # truncates everything shifts it further, and gives itself away by shrinking its output.
    u = probe.arithmetic.precision.result.roundoff
    gain = float(((output * expected).sum(-1) / expected.square().sum(-1)).nanmedian())
    if abs(log_factor) < (4 if log_factor < 0 and gain < 1 - u / 2 else 2) * u:
        return None
    # Beside sinks, a scale can merely shrink rows a little, and so can truncation.
    exact = probe.expected[scope]
    shift, turn = distance(expected, exact), error_after_gain(expected, exact, torch.tensor(1.0))
    if turn.norm() < shift.norm() / 2 and (shift < 4 * u * exact.norm(dim=-1)).all():
        return None
    scale = problem.scale * math.exp(log_factor)
    condition = _describe_scale(abs(scale), abs(problem.scale), problem.query.shape[3])
    return Fault("scale", condition, dataclasses.replace(problem, scale=scale), min_cells=8)


def fit_gain(probe: Comparison, scope: Tensor) -> Fault | None:
    """Fit one factor on the whole output. No named cause does that, but it is still a fault."""
    expected, problem = probe.expected[scope], probe.problem
    gain = float(((probe.output[scope] * expected).sum(-1) / expected.square().sum(-1)).nanmedian())
    if not math.isfinite(gain) or gain == 0:
        return None
    # Rounded statistics give all rows one factor only through the running sum, or if the rows
    # have the same statistics.
    u, log_sum = probe.arithmetic.precision.result.roundoff, probe.log_sum[scope]
    varied = log_sum.max() - log_sum.min() > 8 * u * log_sum.abs().max()
    allowed = probe.exposure.log_gain[scope] - (2 * u * log_sum.abs() if varied else 0)
    if gain > 0 and abs(math.log(gain)) < allowed.max() + u:
        return None
    scaled = dataclasses.replace(problem, value=problem.value.float() * gain)
    return Fault("unexplained", f"the output is multiplied by {gain:.4g}", scaled, min_cells=8)


def fit_kv_heads(probe: Comparison) -> Fault | None:
    """Give each query head the KV head that suits its output best."""
    problem, heads = probe.problem, probe.cells.heads
    if problem.key.shape[1] == 1:
        return None
    few = probe.cells._replace(rows=probe.cells.rows[-4:])
    errors = [
        Comparison(other, few, probe.output[:, -4:], probe.arithmetic).error.sum(dim=1)
        for other in other_kv_heads(problem)
    ]
    kv_heads = problem.kv_heads.clone()
    kv_heads[heads] = torch.stack(errors).argmin(dim=0).cpu()
    moved = heads[kv_heads[heads] != problem.kv_heads[heads]].tolist()
    if not moved:
        return None
    used, meant = (x[moved[0]] + problem.numbering.kv_head for x in (kv_heads, problem.kv_heads))
    condition = f"query head {problem.numbering.head + moved[0]} uses KV head {used}, not {meant}"
    condition += ", and other heads are mixed up too" if len(moved) > 1 else ""
    return Fault("gqa_order", condition, dataclasses.replace(problem, kv_heads=kv_heads))
