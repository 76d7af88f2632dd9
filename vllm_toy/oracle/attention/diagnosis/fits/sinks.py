"""Fits weight that goes to no value: that of sinks, or of slots that hold zeros."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.errors import distance
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.diagnosis.fits.descent import Predictor, fit_groups, fit_one
from vllm_toy.oracle.attention.diagnosis.fits.sample import FitSample
from vllm_toy.oracle.attention.diagnosis.wording import listed_values
from vllm_toy.oracle.pattern import spans

_SINK_SHIFTS = (0.0, -6.0, -4.0, -2.0, -1.0, 1.0, 2.0, 4.0, 6.0)
_SINK_FACTORS = (1.0, 0.0, 0.5, 1.5, 2.0)
_LOG_COUNTS = (0.0, 1.5, 3.0, 4.5, 6.0)
_MAX_EMPTY_SLOTS = 1024
# Truncation shrinks every row too, by up to this many roundoffs.
_TRUNCATION = 4


def _by_sinks(sample: FitSample) -> Predictor:
    bare = sample.probe.against(replace(sample.problem, sinks=None))

    def model(sinks: Tensor) -> Tensor:
        return bare.expected * (bare.log_sum - sinks[:, None]).sigmoid()[..., None]

    return model


def _exceeds_truncation(sample: FitSample, fitted: Tensor) -> bool:
    exact = sample.probe.expected
    limit = _TRUNCATION * sample.probe.precision.result.roundoff * exact.norm(dim=-1)
    return bool((distance(fitted, exact) > limit)[sample.scope].any())


def fit_sinks(sample: FitSample) -> Iterator[Fault]:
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


def fit_empty_slots(sample: FitSample) -> Iterator[Fault]:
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
