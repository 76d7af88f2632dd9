"""vLLM's handling of media: its loaders of files, and the tensors that its scheduler hands on."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_toy.integration.requests import placeholder_of
from vllm_toy.reference.media_files import Media
from vllm_toy.trace.media import RecordedMedia


def load(config: Any, media_info: Any, item: Media, options: Mapping[str, Any]) -> object:
    """Make an entry of `multi_modal_data`, with the loaders of vLLM's chat path.

    `options` are a request's own `media_io_kwargs`.
    """
    from vllm.multimodal.media.connector import MediaConnector, merge_media_io_kwargs
    from vllm.transformers_utils.processor import get_video_processor_cls_name

    if item.is_decoded:
        return item.open_image()
    model = config.model_config
    merged = merge_media_io_kwargs(model.multimodal_config.media_io_kwargs, dict(options))
    connector = MediaConnector(merged)
    if item.modality == "image":
        return connector.fetch_image(item.url)
    if item.modality == "audio":
        return connector.fetch_audio(item.url)
    keywords: dict[str, Any] = {"video_processor": get_video_processor_cls_name(model)}
    if hasattr(media_info, "get_video_frame_limits"):  # Not in vLLM 0.26.
        keywords["video_io_defaults"] = media_info.get_video_frame_limits()
    return connector.fetch_video(item.url, **keywords)


def can_resample() -> bool:
    """Whether the library is installed with which vLLM changes the rate of sound."""
    from vllm.multimodal.parse import MultiModalDataParser

    try:
        MultiModalDataParser(target_sr=16000).parse_mm_data({"audio": (np.zeros(800, "f4"), 8000)})
    except ImportError:
        return False
    return True


def scheduled_media(scheduler_output: Any, config: Any) -> Iterator[RecordedMedia]:
    """The media of the requests that this step admits."""
    is_raw = getattr(config.model_config.multimodal_config, "mm_device_do_normalize", False)
    for new in scheduler_output.scheduled_new_reqs:
        for feature in new.mm_features:
            fields = {name: _as_tensor(field.data) for name, field in (feature.data or {}).items()}
            placeholder = placeholder_of(feature)
            yield RecordedMedia(
                request=new.req_id,
                modality=feature.modality,
                identifier=feature.identifier,
                offset=placeholder.offset,
                length=placeholder.length,
                embedded=[(run.start, run.stop) for run in placeholder.runs()],
                is_raw=bool(is_raw) and placeholder.is_visual,
                data=RecordedMedia.pack({name: x for name, x in fields.items() if x is not None}),
            )


def _as_tensor(data: object) -> Tensor | None:
    """A field as one tensor on the host. None if it is ragged, or holds no numbers."""
    if isinstance(data, Tensor):
        return data.detach().to("cpu")
    if isinstance(data, int | float | np.ndarray):
        return torch.as_tensor(np.array(data))
    if not isinstance(data, list | tuple):
        return None
    parts = [x for x in map(_as_tensor, data) if x is not None]
    is_regular = len(parts) == len(data) and len({x.shape for x in parts}) == 1
    return torch.stack(parts) if is_regular else None
