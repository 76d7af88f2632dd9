"""Requests that are known to kill an engine, or that it answers wrongly on purpose."""

from typing import TYPE_CHECKING, Any

from vllm_toy.integration.protocols import Worker

if TYPE_CHECKING:
    from PIL.Image import Image


def why_no_prompt_logprobs(worker: Worker, device: str) -> str | None:
    config = worker.vllm_config
    if config.cache_config.kv_sharing_fast_prefill:
        return "--kv-sharing-fast-prefill does not compute them"
    if device != "hpu":
        return None
    # In the first two, the runner indexes a batch axis that is gone. In the last, the adapter's
    # kernel gets a mask for the sampled rows alone.
    fatal = {
        "a multimodal model": config.model_config.is_multimodal_model,
        "merged prefill": getattr(worker.model_runner, "use_merged_prefill", False),
        "--enable-lora": config.lora_config is not None,
    }
    setting = next((name for name, applies in fatal.items() if applies), None)
    return setting and f"with {setting}, asking for them kills vllm-gaudi's engine"


def why_image_is_fatal(media_info: Any, image: "Image") -> str | None:
    """`media_info` is the model's `BaseProcessingInfo`.

    With transformers 5.16, Idefics 3 and SmolVLM count no tile in a picture that is not split, and
    the engine dies on its empty tensor.
    """
    if not any(x.__name__ == "Idefics3ProcessingInfo" for x in type(media_info).__mro__):
        return None
    num_tiles = media_info.get_num_patches(
        image_width=image.width,
        image_height=image.height,
        processor=media_info.get_hf_processor(),
        mm_kwargs={},
    )
    return None if num_tiles else "vLLM counts no tiles in a picture of it, which kills the engine"
