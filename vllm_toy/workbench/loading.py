"""Loads a transformers model, and turns a prompt and pictures into its inputs."""

from __future__ import annotations  # Naming a class of transformers would import it.

from collections.abc import Sequence
from typing import NamedTuple

import torch
import transformers
from PIL.Image import Image

from vllm_toy.errors import InputError

MAX_TOKENS = 4096
_DEFAULT_PROMPT = "The quick brown fox jumps over the lazy dog."


class LoadedModel(NamedTuple):
    model: transformers.PreTrainedModel  # Without its head.
    processor: transformers.ProcessorMixin  # Or only a tokenizer, or only an image processor.


def _why_not_loaded(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs its own code; pass --trust-remote-code if you trust it"
    return str(error).strip().partition("\n")[0]


def load(
    name: str, dtype: str, device: str, attention: str | None, remote_code: bool
) -> LoadedModel:
    """Load a hub name or a folder. `attention` is transformers' `attn_implementation`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        torch.empty(0, device=device)  # A wrong device fails here, before any download.
        model = transformers.AutoModel.from_pretrained(
            name, dtype=dtype, attn_implementation=attention, trust_remote_code=remote_code
        )
        model = model.to(device)
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=remote_code)
    except Exception as error:  # The hub, the file formats and the devices each have their own.
        raise InputError(f"cannot load {name} on {device}: {_why_not_loaded(error)}") from None
    return LoadedModel(model, processor)


def _with_placeholders(processor: transformers.ProcessorMixin, prompt: str, count: int) -> str:
    """Put `count` image placeholders in front of a prompt that has none."""
    token = str(getattr(processor, "image_token", ""))
    return prompt if token in prompt else token * count + prompt


def _process(
    processor: transformers.ProcessorMixin, prompt: str | None, images: Sequence[Image]
) -> transformers.BatchFeature:
    sees_only = isinstance(processor, transformers.ImageProcessingMixin)
    reads_only = isinstance(processor, transformers.PreTrainedTokenizerBase)
    if sees_only and (prompt is not None or not images):
        raise InputError("this model takes pictures alone: give --image and no --prompt")
    if reads_only and images:
        raise InputError("this model takes no pictures")
    given: dict[str, object] = {}
    if images:
        given["images"] = list(images)
    if not sees_only:
        text = _DEFAULT_PROMPT if prompt is None else prompt
        given["text"] = _with_placeholders(processor, text, len(images))
    try:
        return processor(**given, return_tensors="pt")
    except (ValueError, IndexError, StopIteration) as error:
        raise InputError(
            f"the processor rejects this prompt with {len(images)} pictures: {error}"
        ) from None


def _check_length(model: transformers.PreTrainedModel, num_tokens: int) -> None:
    text_config = model.config.get_text_config()
    limit = min(MAX_TOKENS, getattr(text_config, "max_position_embeddings", MAX_TOKENS))
    if not 0 < num_tokens <= limit:
        raise InputError(f"the prompt has {num_tokens} tokens, and must have 1 to {limit}")


def prepare(
    model: transformers.PreTrainedModel,
    processor: transformers.ProcessorMixin,
    prompt: str | None,
    images: Sequence[Image],
) -> transformers.BatchFeature:
    """The model's keyword inputs, on its device and in its dtype."""
    inputs = _process(processor, prompt, images)
    if "input_ids" in inputs:
        _check_length(model, num_tokens=inputs["input_ids"].shape[1])
    for name, value in list(inputs.items()):
        if isinstance(value, torch.Tensor):
            dtype = model.dtype if value.is_floating_point() else value.dtype
            inputs[name] = value.to(model.device, dtype)
    return inputs
