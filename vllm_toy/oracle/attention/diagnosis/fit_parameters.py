"""Fits the parameters of the formula: the scale, a gain, KV scales, sinks, ALiBi and KV heads.

Each fit yields its simplest fault first.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import (
    CellComparison,
    best_gain,
    distance,
    error_after_gain,
)
from vllm_toy.oracle.attention.diagnosis.candidates import with_kv_scales
from vllm_toy.oracle.attention.diagnosis.fitting import FitSample, Predictor, fit_groups, fit_one
from vllm_toy.oracle.attention.exact import chunks
from vllm_toy.oracle.attention.problem import KvScales, Problem
from vllm_toy.oracle.causes import Fault
from vllm_toy.oracle.wording import listed_values, spans

# Logarithms of the factors on the logits from which the best starts a fit.
_SCALE_STARTS = (0.0, -5.0, -4.0, -3.0, -2.0, -1.0, 1.0, 2.0, 3.0, 4.0, 5.0)

_SINK_SHIFTS = (0.0, -6.0, -4.0, -2.0, -1.0, 1.0, 2.0, 4.0, 6.0)
_SINK_FACTORS = (1.0, 0.0, 0.5, 1.5, 2.0)
_LOG_COUNTS = (0.0, 1.5, 3.0, 4.5, 6.0)
_MAX_EMPTY_SLOTS = 1024
# Truncation shrinks every row too, by up to this many roundoffs.
_TRUNCATION = 4

# Slopes span many octaves and either sign, so it is their inverse hyperbolic sine that is fitted:
# that of a factor on them, or of the bias on the furthest key.
_SLOPE_FACTOR_STARTS = (0.9, 0.1, 0.4, 1.5, 2.5, 3.5, 4.5, -0.2, -0.9, -2.0)
_SLOPE_BIAS_STARTS = (0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.5, 9.0, -1.0, -2.5, -4.0, -6.0)


def _by_log_factor(sample: FitSample) -> Predictor:
    parts = list(chunks(sample.problem, sample.cells))

    def model(log_factors: Tensor) -> Tensor:
        expected = torch.empty_like(sample.probe.output)
        for chunk in parts:
            factors = log_factors[chunk.place.heads, None, None].exp()
            expected[chunk.place] = replace(chunk, query=chunk.query * factors).softmax().output
        return expected

    return model


def fit_scale(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit the factor on the logits."""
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
    """Whether rounding explains a fitted scale. `fitted`, `[cells, Dv]`, is its output."""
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


def fit_gain(sample: FitSample) -> Iterator[Fault[Problem]]:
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


def fit_kv_scales(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit the scales of K and V: one pair for all KV heads, then one for each."""
    problem = sample.problem
    if problem.kv_scales is None:
        return
    kv_heads = problem.kv_heads[sample.cells.heads]
    yield _kv_scale_fault(sample, problem.kv_scales, torch.zeros_like(kv_heads))
    if len(kv_heads.unique()) > 1:
        yield _kv_scale_fault(sample, problem.kv_scales, kv_heads)


def _kv_scale_fault(sample: FitSample, intended: KvScales, groups: Tensor) -> Fault[Problem]:
    """Fit the scales of K and V. Heads with one number in `groups`, `[h]`, share their factors."""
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


def _by_sinks(sample: FitSample) -> Predictor:
    bare = sample.probe.against(replace(sample.problem, sinks=None))

    def model(sinks: Tensor) -> Tensor:
        return bare.expected * (bare.log_sum - sinks[:, None]).sigmoid()[..., None]

    return model


def _exceeds_truncation(sample: FitSample, fitted: Tensor) -> bool:
    exact = sample.probe.expected
    limit = _TRUNCATION * sample.probe.precision.result.roundoff * exact.norm(dim=-1)
    return bool((distance(fitted, exact) > limit)[sample.scope].any())


def fit_sinks(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit how often the sinks are counted, then a factor on them, then each head's."""
    problem = sample.problem
    if problem.sinks is None:
        return
    heads = sample.cells.heads
    intended = problem.sinks[heads]
    model = _by_sinks(sample)

    def by_shifts(shifts: Tensor) -> Tensor:
        return model(intended + shifts)

    fits = []
    shift = fit_one(by_shifts, sample, _SINK_SHIFTS)
    times = f"{math.exp(shift):.2g}"
    how_often = "twice" if times == "2" else f"{math.exp(shift):.3g} times"
    fits.append((f"each sink is counted {how_often}", intended + shift, 1))

    factor = fit_one(lambda factors: model(intended * factors), sample, _SINK_FACTORS)
    fits.append((f"the sinks are multiplied by {factor:.3g}", intended * factor, 1))

    if len(heads) > 1:
        each = intended + fit_groups(by_shifts, sample, _SINK_SHIFTS, heads)
        order = heads.argsort()
        numbers = spans((heads[order] + problem.numbering.head).tolist())
        words = f"{listed_values(each[order])}, not {listed_values(intended[order])}"
        fits.append((f"the sinks of heads {numbers} are {words}", each, len(heads)))

    for condition, fitted, num_fitted in fits:
        if _exceeds_truncation(sample, model(fitted)):
            sinks = problem.sinks.clone()
            sinks[heads] = fitted
            faulty = replace(problem, sinks=sinks)
            yield Fault(
                "sinks_wrong", condition, faulty, min_cells=8 * num_fitted, num_fitted=num_fitted
            )


def fit_empty_slots(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit how many further slots a row sees whose key and value are zero."""
    problem = sample.problem
    intended = problem.sinks
    if intended is None:
        intended = sample.probe.output.new_full((problem.num_heads,), -torch.inf)
    heads = sample.cells.heads
    model = _by_sinks(sample)

    # A key of zeros has a logit of zero, so n of them act as a sink of log n.
    log_count = fit_one(lambda logs: model(intended[heads].logaddexp(logs)), sample, _LOG_COUNTS)
    count = round(math.exp(log_count))
    if not 1 <= count <= _MAX_EMPTY_SLOTS:
        return
    sinks = intended.logaddexp(intended.new_tensor(math.log(count)))
    if _exceeds_truncation(sample, model(sinks[heads])):
        slots = (
            "1 slot too many, which holds" if count == 1 else f"{count} slots too many, which hold"
        )
        condition = f"a row sees {slots} zeros"
        yield Fault(
            "wrong_keys", condition, replace(problem, sinks=sinks), min_cells=8, num_fitted=1
        )


def _by_slopes(sample: FitSample) -> Predictor:
    problem = sample.problem
    parts = list(chunks(replace(problem, alibi_slopes=None), sample.cells))
    unbiased = [chunk.logits() for chunk in parts]

    def model(slopes: Tensor) -> Tensor:
        expected = torch.empty_like(sample.probe.output)
        for chunk, logits in zip(parts, unbiased, strict=True):
            positions = chunk.cells.rows[:, None] + problem.query_offset
            distances = (positions - chunk.keys).abs().to(problem.device)
            bias = slopes[chunk.place.heads, None, None] * distances
            expected[chunk.place] = chunk.softmax(logits - bias).output
        return expected

    return model


def fit_alibi(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit one factor on all slopes, then each head's slope."""
    problem = sample.problem
    all_slopes = problem.alibi_slopes
    if all_slopes is None:
        return
    batch = sample.cells.batch
    heads = sample.cells.heads
    intended = all_slopes[batch, heads]
    model = _by_slopes(sample)

    def fault(fitted: Tensor, remark: str, num_fitted: int) -> Iterator[Fault[Problem]]:
        # A sound kernel may hold its slopes in the working format.
        u = sample.probe.precision.result.roundoff
        if torch.allclose(fitted, intended, rtol=8 * u, atol=0):
            return
        slopes = all_slopes.clone()
        slopes[batch, heads] = fitted
        order = heads.argsort()
        numbers = spans((heads[order] + problem.numbering.head).tolist())
        subject = (
            f"slope of head {numbers} is" if len(heads) == 1 else f"slopes of heads {numbers} are"
        )
        words = f"{listed_values(fitted[order])}, not {listed_values(intended[order])}"
        condition = f"the ALiBi {subject} {words}{remark}"
        faulty = replace(problem, alibi_slopes=slopes)
        yield Fault(
            "alibi_wrong", condition, faulty, min_cells=8 * num_fitted, num_fitted=num_fitted
        )

    asinh_factor = fit_one(lambda x: model(intended * x.sinh()), sample, _SLOPE_FACTOR_STARTS)
    factor = intended.new_tensor(asinh_factor).sinh()
    yield from fault(intended * factor, f" ({float(factor):.3g} times as large)", 1)

    num_keys = problem.num_keys
    furthest = fit_groups(lambda x: model(x.sinh() / num_keys), sample, _SLOPE_BIAS_STARTS, heads)
    yield from fault(furthest.sinh() / num_keys, "", len(heads))


def fit_kv_heads(probe: CellComparison) -> Fault[Problem] | None:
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
