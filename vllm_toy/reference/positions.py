"""M-RoPE's positions of a prompt with media, which transformers works out in `get_rope_index`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def resume_text_after_videos(model: Any) -> None:
    """Make what follows a video start after its greatest position, on any axis.

    That is the rule of the Qwen2-VL paper, of vLLM and of transformers 4. transformers 5 counts
    only a frame's height and width, so its text overlaps the times of a longer video.
    """
    owner = _owner_of_positions(model)
    owner.get_rope_index = functools.update_wrapper(
        functools.partial(_without_overlap, owner.get_rope_index, model.config.video_token_id),
        owner.get_rope_index,
    )


def _without_overlap(
    get_rope_index: Callable[..., tuple[Tensor, Tensor]],
    video_token: int,
    input_ids: Tensor,
    *args: object,
    **kwargs: object,
) -> tuple[Tensor, Tensor]:
    positions, deltas = get_rope_index(input_ids, *args, **kwargs)  # [3, 1, tokens] and [1, 1]
    is_video = input_ids[0] == video_token
    for last in (is_video[:-1] & ~is_video[1:]).nonzero().flatten().tolist():
        positions[..., last + 1 :] += positions[..., last].max() + 1 - positions[0, 0, last + 1]
    return positions, deltas


def rope_table(model: Any, inputs: Mapping[str, Tensor], hidden: Tensor) -> tuple[Tensor, ...]:
    """The cosines and sines that the decoder's layers get for these inputs."""
    get_rope_index = _owner_of_positions(model).get_rope_index
    names = inspect.signature(get_rope_index).parameters
    positions, _ = get_rope_index(**{name: x for name, x in inputs.items() if name in names})
    rotary = model.get_decoder().rotary_emb
    # The class's own, since the reference has taken over that of the instance.
    return type(rotary).forward(rotary, hidden, positions)


def _owner_of_positions(model: Any) -> Any:
    return next(module for module in model.modules() if hasattr(module, "get_rope_index"))
