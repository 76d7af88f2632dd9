"""Writes requests for one checkpoint and one engine, and knows which paths each will take."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from PIL.Image import Image

from vllm_toy.errors import InputError
from vllm_toy.verification import material, traits
from vllm_toy.verification.exchange import Request
from vllm_toy.verification.limits import Limits

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from vllm_toy.reference.checkpoint import Checkpoint

_PLACEHOLDERS = ("image_token_id", "image_token_index", "video_token_id", "audio_token_id")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# Scoring a prompt takes the engine a row of logits for each token, which it has not reserved.
_MAX_SCORED_PROMPT = 1100


def _window(config: "PretrainedConfig") -> int | None:
    layer_types = getattr(config, "layer_types", None)
    if layer_types and "chunked_attention" in layer_types:
        return config.attention_chunk_size
    if layer_types and "sliding_attention" not in layer_types:
        return None
    return getattr(config, "sliding_window", None) or None


def _original_contexts(parameters: Mapping[str, object]) -> Iterator[int]:
    """RoPE's parameters may be nested by the type of layer."""
    for name, value in parameters.items():
        if isinstance(value, Mapping):
            yield from _original_contexts(value)
        elif name == _ORIGINAL_CONTEXT and isinstance(value, int):
            yield value


def _thresholds(config: "PretrainedConfig", limits: Limits) -> dict[str, int]:
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    chunk_size = limits.max_num_batched_tokens if limits.has_chunked_prefill else None
    lengths = {
        traits.PAST_THE_WINDOW: _window(config),
        traits.PAST_THE_ORIGINAL_CONTEXT: max(_original_contexts(rope_parameters), default=None),
        traits.CHUNKING: chunk_size,
    }
    return {trait: length for trait, length in lengths.items() if length is not None}


class Drafter:
    def __init__(self, checkpoint: "Checkpoint", limits: Limits) -> None:
        self.checkpoint = checkpoint
        self.limits = limits
        text_config = checkpoint.config.get_text_config()
        self.vocab_size: int = text_config.vocab_size
        # For each trait that comes with length, the greatest length without it.
        self.thresholds = _thresholds(text_config, limits)
        self._placeholders = {getattr(checkpoint.config, name, None) for name in _PLACEHOLDERS}

    @property
    def reads_images(self) -> bool:
        return self.checkpoint.image_reader is not None

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.checkpoint.tokenizer.encode(text, verbose=False))

    def tokens(self, length: int, seed: str) -> tuple[int, ...]:
        """The start of a natural text."""
        encoded = self.encode(material.prose(length, seed))
        usable = [x for x in encoded if x < self.vocab_size and x not in self._placeholders]
        if len(usable) < length:
            raise InputError(
                "the checkpoint's tokenizer makes too few tokens of plain text. "
                "Are its files missing?"
            )
        return tuple(usable[:length])

    def question_about(self, images: Sequence[Image]) -> tuple[int, ...] | str:
        reader = self.checkpoint.image_reader
        assert reader is not None
        return reader.question(material.QUESTION, images)

    def length_of(self, prompt: tuple[int, ...] | str, images: Sequence[Image]) -> int:
        """With each image's tokens."""
        if not images:
            return len(prompt)
        reader = self.checkpoint.image_reader
        assert reader is not None
        return reader.inputs(prompt, images)["input_ids"].shape[1]

    def request(
        self,
        name: str,
        prompt: tuple[int, ...] | str,
        max_tokens: int,
        images: Sequence[Image] = (),
    ) -> Request | None:
        """None if the prompt leaves no room for a token."""
        length = self.length_of(prompt, images)
        max_tokens = min(max_tokens, self.limits.max_model_len - length)
        if max_tokens < 1:
            return None
        found = [traits.IMAGES] if images else []
        if length == 1:
            found.append(traits.ONE_TOKEN)
        for trait, threshold in self.thresholds.items():
            reached = length if trait == traits.CHUNKING else length + max_tokens - 1
            if reached > threshold:
                found.append(trait)
        return Request(
            name,
            prompt,
            max_tokens,
            salt=secrets.token_hex(16),
            scores_prompt=length <= _MAX_SCORED_PROMPT and not self.limits.why_no_prompt_logprobs,
            images=tuple(images),
            traits=tuple(found),
        )


def with_trait(request: Request, trait: str) -> Request:
    return replace(request, traits=(*request.traits, trait))
