"""M-RoPE's positions of a prompt with media, which transformers works out in `get_rope_index`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SECONDS = "second_per_grid_ts"  # For each video, the time from one pair of its frames to the next.
_GRIDS = "video_grid_thw"  # For each video, its pairs of frames, and their rows and columns.


def place_videos_as_vllm(model: Any, dtype: torch.dtype) -> None:
    """Make a Qwen2-VL follow vLLM in two rules, for which no device is to blame.

    What follows a video starts after its greatest position on any axis. transformers 5 counts only
    a frame's height and width, so its text overlaps the times of a longer video.

    The seconds from one pair of frames to the next are rounded to the engine's `dtype`, like every
    output of the processor. A position is a whole number, so that can move a frame by one.
    transformers 5.16 cuts them to whole seconds instead.
    """
    owner = _owner_of_positions(model)
    original = owner.get_rope_index

    @functools.wraps(original)
    def get_rope_index(input_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        positions, deltas = original(input_ids, *args, **kwargs)  # [3, 1, tokens] and [1, 1]
        is_video = F.pad((input_ids[0] == model.config.video_token_id).int(), (1, 1))
        runs = is_video.diff().nonzero().view(-1, 2).tolist()
        for number, (start, stop) in enumerate(runs if kwargs.get(_GRIDS) is not None else ()):
            if kwargs.get(SECONDS) is not None:
                seconds = float(kwargs[SECONDS][number].to(dtype))
                step = seconds * model.config.vision_config.tokens_per_second
                times = [int(pair * step) for pair in range(int(kwargs[_GRIDS][number, 0]))]
                spread = positions.new_tensor(times).repeat_interleave((stop - start) // len(times))
                positions[0, 0, start:stop] = positions[0, 0, start] + spread
            following = positions[..., stop:]
            following += positions[..., stop - 1].max() + 1 - following[:1, :, :1]
        return positions, deltas

    owner.get_rope_index = get_rope_index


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
