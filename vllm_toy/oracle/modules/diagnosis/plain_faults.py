"""Faults that show in a part's result alone, with no further run of the reference."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_toy.oracle.finding import Explanation
from vllm_toy.oracle.modules.diagnosis.target import (
    FailingPart,
    Fit,
    Target,
    is_about,
    likeness,
    projection,
)
from vllm_toy.oracle.modules.judge import PARTS, has_gain
from vllm_toy.oracle.wording import spans
from vllm_toy.reference.layout import PartKind

# Settings that multiply or divide a whole part's result.
_SCALES = {
    PartKind.LOGITS: ("logits_scaling", "logit_scale", "lm_head_multiplier"),
    PartKind.EMBEDDING: ("embedding_multiplier", "scale_emb"),
}
_UNRELATED = 0.2  # A cosine.


def without_result(got: Tensor) -> Explanation | None:
    """Return the cause if the device's wrong rows, `[n, width]`, hold no result at all."""
    num_spoilt = int((~got.isfinite()).any(dim=1).sum())
    if num_spoilt:
        evidence = f"Cause: {num_spoilt:,} rows hold NaN or infinity, though the input is finite."
        return Explanation("non_finite", evidence)
    return None if got.any() else Explanation("zeros", "Cause: the wrong rows are zero.")


def evident(failure: FailingPart) -> list[Explanation]:
    """Return the causes that need no fit."""
    comparison = failure.comparison
    index = torch.searchsorted(comparison.positions, failure.errors.position[failure.wrong])
    found = without_result(failure.got[index, comparison.view.measured])
    if found is not None and found.cause == "zeros" and failure.is_everywhere:
        evidence = "Or, with the same output: a weight was never loaded, and is zero."
        return [found, Explanation("weights_not_loaded", evidence)]
    return [] if found is None else [found]


def simple(failure: FailingPart, target: Target) -> Iterator[Fit]:
    """Try the faults that one number describes, or none."""
    yield _gain(failure, target)

    offset = float(target.error.mean())
    yield target.fit("offset", f"{offset:.4g} is added to its output", target.expected + offset)

    is_zero = ~target.got.any(dim=0) & target.expected.any(dim=0)
    if is_zero.any():
        channels = spans(is_zero.nonzero().flatten().tolist())
        yield target.fit("zeros", f"channels {channels} are zero", target.expected * ~is_zero)


def _gain(failure: FailingPart, target: Target) -> Fit:
    gain = target.factor(target.expected, target.got)
    condition = f"its output is {gain:.4g} times the right one{_which_scale(failure, gain)}"
    fit = target.fit("gain", condition, gain * target.expected)
    rows = failure.errors[failure.wrong]
    # A gain that is smaller than the noise shows only across rows.
    is_faint = rows.ratio().max() <= PARTS.row and fit.misfit <= 1.5
    if is_faint and has_gain(rows, failure.reference.roundings.of_ops):
        return fit._replace(holds=True)
    return fit


def _which_scale(failure: FailingPart, gain: float) -> str:
    for name in _SCALES.get(PartKind(failure.spec.kind), ()):
        value = failure.setting(name)
        if not value or value == 1:
            continue
        meant = 1 / value if name == "logits_scaling" else value
        if is_about(gain, 1 / meant):
            return f", as if {name} ({value:g}) were left out"
        if is_about(gain, meant):
            return f", as if {name} ({value:g}) were applied twice"
    return ""


def general(failure: FailingPart, target: Target) -> Iterator[Fit]:
    """Try a number for each row, or for each channel. Any simpler fault that fits comes first."""
    gains = projection(target.got, target.expected, dim=1)
    condition = f"each row has a gain of its own, from {gains.min():.4g} to {gains.max():.4g}"
    yield target.fit("gain", condition, gains * target.expected)

    if not target.has_many_rows or failure.spec.kind == PartKind.LOGITS:
        return
    # The same token gives the same row, which any values per channel fit.
    if len(target.expected.unique(dim=0)) < len(target.expected) / 2:
        return
    offsets = target.error.mean(dim=0)
    size = offsets.square().mean().sqrt()
    condition = (
        f"one vector is added to every row, as by a wrong bias, of about {size:.3g} a channel"
    )
    yield target.fit("offset", condition, target.expected + offsets)

    gains = projection(target.got, target.expected, dim=0)
    extent = f"from {gains.min():.4g} to {gains.max():.4g}"
    if failure.spec.kind == PartKind.NORM:
        condition = f"its weight is not the checkpoint's: channels have gains {extent}"
        yield target.fit("weights_not_loaded", condition, gains * target.expected)
    else:
        condition = f"each channel has a gain of its own, {extent}"
        yield target.fit("gain", condition, gains * target.expected)


def unrelated(failure: FailingPart, target: Target) -> Explanation | None:
    """Suspect an unloaded weight if every row is unrelated to the right one. A few rows are not."""
    cosine = likeness(target.got, target.expected)
    if not failure.is_everywhere or not target.has_many_rows or abs(cosine) > _UNRELATED:
        return None
    if failure.spec.kind == PartKind.GLUE:
        return None
    return Explanation(
        "weights_not_loaded",
        "Possible cause: a weight was never loaded. In every row the output is unrelated to the "
        f"right one (a cosine of {cosine:.2f}).",
    )


def what_is_known(target: Target) -> str:
    size = float((target.got.norm(dim=1) / target.expected.norm(dim=1)).median())
    cosine = likeness(target.got, target.expected)
    angle = math.degrees(math.acos(max(-1.0, min(1.0, cosine))))
    return f"A wrong row is {size:.3g} times as long as the right one, and {angle:.1f} degrees off."
