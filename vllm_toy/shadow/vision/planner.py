"""Chooses which vision layers to check when images arrive."""

from collections.abc import Sequence, Set

from vllm_toy.integration.requests import EncoderInput
from vllm_toy.shadow.budget import TimeBudget
from vllm_toy.shadow.vision.tap import EncoderTap

_CHECKS_PER_STEP = 4


def plan_encoders(
    taps: Sequence[EncoderTap],
    images: list[EncoderInput],
    budget: TimeBudget,
    is_split: bool = False,
    in_full: Set[str] = frozenset(),
) -> None:
    """The least-checked layers go first. Every layer's first check is paid for later.

    If ranks split the images between them, we cannot tell which ones this rank gets.
    Every call with an image of a request in `in_full` is checked, in every layer and row.
    """
    if not images:
        return
    crops = [] if is_split else [crop for image in images for crop in image.crops]
    owed = {crop.request for image in images for crop in image.crops if crop.request in in_full}
    affordable = min(_CHECKS_PER_STEP, budget.affordable_checks("vision"))
    for index, tap in enumerate(sorted(taps, key=lambda tap: tap.turns)):
        is_wanted = budget.unlimited or index < affordable or not tap.turns
        tap.expect(is_wanted, crops, owed)
