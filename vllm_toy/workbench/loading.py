"""Loads a transformers model, and turns a prompt and pictures into its inputs."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL.Image import Image

from vllm_toy.errors import InputError

MAX_TOKENS = 4096
_DEFAULT_PROMPT = "The quick brown fox jumps over the lazy dog."


def load(
    name: str, dtype: str, device: str, attention: str | None, remote_code: bool
) -> tuple[Any, Any]:
    """Return the model, without its head, and its processor."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        torch.empty(0, device=device)
        model = transformers.AutoModel.from_pretrained(
            name, dtype=dtype, attn_implementation=attention, trust_remote_code=remote_code
        )
        return model.to(device), transformers.AutoProcessor.from_pretrained(
            name, trust_remote_code=remote_code
        )
    except Exception as error:  # The hub, the file formats and the devices each have their own.
        reason = (
            "it needs its own code; pass --trust-remote-code if you trust it"
            if "trust_remote_code" in str(error)
            else str(error).strip().partition("\n")[0]
        )
        raise InputError(f"cannot load {name} on {device}: {reason}") from None


def _with_placeholders(processor: Any, prompt: str, count: int) -> str:
    token = str(getattr(processor, "image_token", ""))
    return prompt if token in prompt else token * count + prompt


def prepare(
    model: Any, processor: Any, prompt: str | None, images: Sequence[Image]
) -> dict[str, Any]:
    sees_only = isinstance(processor, transformers.ImageProcessingMixin)
    reads_only = isinstance(processor, transformers.PreTrainedTokenizerBase)
    if sees_only and (prompt is not None or not images):
        raise InputError("this model takes pictures alone: give --image and no --prompt")
    if reads_only and images:
        raise InputError("this model takes no pictures")
    given: dict[str, Any] = {"images": list(images)} if images else {}
    if not sees_only:
        given["text"] = _with_placeholders(
            processor, _DEFAULT_PROMPT if prompt is None else prompt, len(images)
        )
    try:
        inputs = processor(**given, return_tensors="pt")
    except (ValueError, IndexError, StopIteration) as error:
        raise InputError(
            f"the processor rejects this prompt with {len(images)} pictures: {error}"
        ) from None
    if "input_ids" in inputs:
        limit = min(
            MAX_TOKENS,
            getattr(model.config.get_text_config(), "max_position_embeddings", MAX_TOKENS),
        )
        if not 0 < (count := inputs["input_ids"].shape[1]) <= limit:
            raise InputError(f"the prompt has {count} tokens, and must have 1 to {limit}")
    return {
        name: x.to(model.device, model.dtype if x.is_floating_point() else x.dtype)
        if isinstance(x, torch.Tensor)
        else x
        for name, x in inputs.items()
    }
