"""The mask of a layer in which an image's tokens see each other."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from vllm_toy.oracle.attention.spec import NO_LIMIT, AttentionSpec, Sides
from vllm_toy.oracle.finding import Finding, Location, Verdict
from vllm_toy.oracle.pattern import spans


def _looking_ahead(images: Sequence[range], rows: range) -> list[range]:
    """The images in which one of the positions `rows` sees a later one."""
    return [run for run in images if max(run.start, rows.start) < min(run.stop - 1, rows.stop)]


def with_image_mask(
    causal: AttentionSpec, images: Sequence[range], rows: range, num_keys: int
) -> AttentionSpec:
    """A row sees up to the end of its image. A window still hides earlier keys, as in Gemma."""
    ahead = _looking_ahead(images, rows)
    if not ahead:
        return causal
    positions = torch.arange(rows.start, rows.stop)
    reach = positions
    for run in ahead:
        reach = reach.masked_fill((positions >= run.start) & (positions < run.stop), run.stop - 1)
    mask = torch.arange(num_keys) <= reach[:, None]
    window = Sides(causal.window - 1, NO_LIMIT) if isinstance(causal.window, int) else None
    return dataclasses.replace(causal, is_causal=False, attn_mask=mask, window=window)


def check_image_is_whole(
    images: Sequence[range], rows: range, num_keys: int, heads: range
) -> Finding | None:
    """A bug if the step ends inside an image, since no kernel can then see all of it."""
    cut = next((run for run in _looking_ahead(images, rows) if run.stop > num_keys), None)
    if cut is None:
        return None
    evidence = (
        f"The tokens of the image at positions {spans(cut)} should all see each other, and the "
        f"step ends at position {num_keys - 1}. --disable-chunked-mm-input keeps an image whole."
    )
    return Finding(
        Verdict.BUG,
        ("wrong_keys",),
        budget_ratio=math.inf,
        worst=Location(0, heads.start, max(cut.start, rows.start)),
        evidence=(evidence,),
        head_ratios=(math.inf,) * len(heads),
    )
