"""Fits factors on the logits and on the output: the scale, a gain, and the scales of K and V."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.errors import best_gain, distance, error_after_gain
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.diagnosis.fits.descent import Predictor, fit_groups, fit_one
from vllm_toy.oracle.attention.diagnosis.fits.sample import FitSample
from vllm_toy.oracle.attention.diagnosis.scale_faults import with_kv_scales
from vllm_toy.oracle.attention.exact.blocks import chunks
from vllm_toy.oracle.attention.scales import KvScales

# Logarithms of the factors on the logits from which the best starts a fit.
_SCALE_STARTS = (0.0, -5.0, -4.0, -3.0, -2.0, -1.0, 1.0, 2.0, 3.0, 4.0, 5.0)


def _by_log_factor(sample: FitSample) -> Predictor:
    parts = list(chunks(sample.problem, sample.cells))

    def model(log_factors: Tensor) -> Tensor:
        expected = torch.empty_like(sample.probe.output)
        for chunk in parts:
            factors = log_factors[chunk.place.heads, None, None].exp()
            expected[chunk.place] = replace(chunk, query=chunk.query * factors).softmax().output
        return expected

    return model


def fit_scale(sample: FitSample) -> Iterator[Fault]:
    problem = sample.problem
    if not problem.scale:
        return
    model = _by_log_factor(sample)
    log_factor = fit_one(model, sample, _SCALE_STARTS)
    fitted = model(sample.probe.output.new_full((len(sample.cells.heads),), log_factor))
    if _rounding_explains(log_factor, fitted[sample.scope], sample):
        return
    scale = problem.scale * math.exp(log_factor)
    condition = _describe_scale(abs(scale), abs(problem.scale), problem.head_size)
    yield Fault("scale", condition, replace(problem, scale=scale), min_cells=8, num_fitted=1)


def _rounding_explains(log_factor: float, fitted: Tensor, sample: FitSample) -> bool:
    """`fitted`, `[cells in scope, Dv]`, is the output at that factor on the scale."""
    # Rounding the constant, or truncating the logits, shifts the scale too. A kernel that
    # truncates everything shifts it further, and gives itself away by shrinking its output.
    probe = sample.probe
    u = probe.precision.result.roundoff
    gain = _median_gain(probe.output[sample.scope], fitted)
    truncates = log_factor < 0 and gain < 1 - u / 2
    allowed = 4 * u if truncates else 2 * u
    if abs(log_factor) < allowed:
        return True
    # Beside sinks, a scale can merely shrink rows a little, and so can truncation.
    exact = probe.expected[sample.scope]
    shift = distance(fitted, exact)
    turn = error_after_gain(fitted, exact, log_gain=exact.new_tensor(1.0))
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


def fit_gain(sample: FitSample) -> Iterator[Fault]:
    """Fit one factor on the whole output. No named cause does that, but it is still a fault."""
    probe = sample.probe
    scope = sample.scope
    gain = _median_gain(probe.output[scope], probe.expected[scope])
    if not math.isfinite(gain) or gain == 0:
        return
    # Rounded statistics give all rows one factor only through the running sum, or if the rows
    # have the same statistics.
    u = probe.precision.result.roundoff
    log_sum = probe.log_sum[scope]
    allowed = probe.coarse_terms.log_gain[scope]
    if log_sum.max() - log_sum.min() > 8 * u * log_sum.abs().max():
        allowed = allowed - 2 * u * log_sum.abs()
    if gain > 0 and abs(math.log(gain)) < allowed.max() + u:
        return
    scaled = replace(probe.problem, value=probe.problem.value.float() * gain)
    condition = f"the output is multiplied by {gain:.4g}"
    yield Fault("unexplained", condition, scaled, min_cells=8, num_fitted=1)


def fit_kv_scales(sample: FitSample) -> Iterator[Fault]:
    """Fit the scales of K and V: one pair for all KV heads, then one for each."""
    problem = sample.problem
    if problem.kv_scales is None:
        return
    kv_heads = problem.kv_heads[sample.cells.heads]
    yield _kv_scale_fault(sample, problem.kv_scales, torch.zeros_like(kv_heads))
    if len(kv_heads.unique()) > 1:
        yield _kv_scale_fault(sample, problem.kv_scales, kv_heads)


def _kv_scale_fault(sample: FitSample, intended: KvScales, groups: Tensor) -> Fault:
    """The heads of a group, `[h]`, share the factors by which their scales are off."""
    output = sample.probe.output
    by_log_factor = _by_log_factor(sample)

    def whatever_the_gain(log_factors: Tensor) -> Tensor:
        expected = by_log_factor(log_factors)
        return expected * best_gain(output, expected).nan_to_num(1)[..., None]

    log_factors = fit_groups(whatever_the_gain, sample, _SCALE_STARTS, groups)
    gains = best_gain(output, by_log_factor(log_factors)).where(sample.scope, torch.nan)

    key_scales = intended.key.clone()
    value_scales = intended.value.clone()
    kv_heads = sample.problem.kv_heads[sample.cells.heads]
    for group in groups.unique():
        members = groups == group
        their_kv_heads = kv_heads[members].unique()
        key_scales[:, their_kv_heads] *= log_factors[members][0].exp()
        value_scales[:, their_kv_heads] *= gains[members].nanmedian()
    fault = with_kv_scales(sample.problem, sample.cells, KvScales(key_scales, value_scales))
    return fault._replace(min_cells=None, num_fitted=2 * len(groups.unique()))
