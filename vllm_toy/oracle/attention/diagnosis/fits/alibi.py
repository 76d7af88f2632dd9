"""Fits ALiBi's slopes."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.diagnosis.fits.descent import Predictor, fit_groups, fit_one
from vllm_toy.oracle.attention.diagnosis.fits.sample import FitSample
from vllm_toy.oracle.attention.diagnosis.wording import listed_values
from vllm_toy.oracle.attention.exact.blocks import chunks
from vllm_toy.oracle.pattern import spans

# Slopes span many octaves and either sign, so it is their inverse hyperbolic sine that is fitted:
# that of a factor on them, or of the bias on the furthest key.
_SLOPE_FACTOR_STARTS = (0.9, 0.1, 0.4, 1.5, 2.5, 3.5, 4.5, -0.2, -0.9, -2.0)
_SLOPE_BIAS_STARTS = (0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.5, 9.0, -1.0, -2.5, -4.0, -6.0)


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


def fit_alibi(sample: FitSample) -> Iterator[Fault]:
    """Fit one factor on all slopes, then each head's slope."""
    problem = sample.problem
    all_slopes = problem.alibi_slopes
    if all_slopes is None:
        return
    batch = sample.cells.batch
    heads = sample.cells.heads
    intended = all_slopes[batch, heads]
    model = _by_slopes(sample)

    def fault(fitted: Tensor, remark: str, num_fitted: int) -> Iterator[Fault]:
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
