"""Makes requests for one checkpoint and engine, from built-in material or from users' prompts.

The built-in text and pictures are the same in every run.
"""

import numbers
import random
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Image, Resampling, blend, fromarray

from vllm_toy.errors import InputError
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.exchange import Limits, Request, max_tokens_of
from vllm_toy.verification.traits import Trait

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from vllm_toy.reference.checkpoint import Checkpoint

_PLACEHOLDERS = ("image_token_id", "image_token_index", "video_token_id", "audio_token_id")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# Scoring a prompt takes the engine a row of logits for each token, which it has not reserved.
_MAX_SCORED_PROMPT = 1100
# Text, token ids, or one of vLLM's prompt dictionaries.
Prompt = str | Sequence[int] | Mapping[str, object]
_MAX_TOKENS = 16
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # What Python makes of bytes that are not text.
_SENTENCES = (
    "The ferry left at seven, although the fog had not yet lifted from the harbour.",
    "Marta counted 43 crates of pears and wrote the number on the back of her hand.",
    "Nobody on the island could remember when the lighthouse had last been painted.",
    "If the tide is low by noon, you can walk to the chapel without getting wet.",
    "A heron stood in the ditch behind the school and ignored the children entirely.",
    '"Have you seen my other glove?" asked the pilot, who was already ten minutes late.',
    "Bread rises more slowly in a cold kitchen, but it tastes better for the wait.",
    "In 1908 the council bought a second pump, which is still kept in the cellar.",
    "The function returns an empty list when the file has no header, and logs a warning.",
    "Copper conducts heat about twenty times as well as stainless steel does.",
    "She tuned the cello twice, opened the window, and began again from the slow movement.",
    "Three roads meet at the mill: one to the coast, one to the quarry, one to nowhere.",
    "The invoice came to $218.50, including delivery and a deposit on the barrels.",
    "By October the bees had stopped flying, and the orchard smelled of wet leaves.",
    "To find the area of a triangle, multiply its base by its height and halve the result.",
    "His grandmother spoke four languages and complained about the weather in all of them.",
    "Der Zug nach Bremen hat heute leider eine halbe Stunde Verspätung, sagte der Schaffner.",
    "The night nurse checked each chart, dimmed the lamps, and sat down to her tea.",
    "Most of the map was blank, apart from a river that someone had drawn in pencil.",
    "Why the clock struck thirteen that evening has never been properly explained.",
    "A good knot is easy to tie, holds under load, and can be undone with cold fingers.",
    "The visiting team scored in the last minute, and the whole stand fell silent.",
    "Please return the key to the office before Friday, or leave it with a neighbour.",
)
_MIN_WORDS = min(len(sentence.split()) for sentence in _SENTENCES)
QUESTION = "What do you see here, and which colours stand out?"
# Width and height. Thin pictures are cheap for a model that cuts the long side into tiles.
PICTURE_SIZES = ((232, 56), (42, 174))


class WorkloadBuilder:
    """Makes requests that fit an engine's limits, and knows which paths each will take."""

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
        """The first tokens of a natural text."""
        encoded = self.encode(prose(length, seed))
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
        return reader.question(QUESTION, images)

    def length_of(self, prompt: tuple[int, ...] | str, images: Sequence[Image]) -> int:
        """Count a prompt's tokens, with each image's."""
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
        """Make a request, or return None if the prompt leaves no room for a token."""
        length = self.length_of(prompt, images)
        max_tokens = min(max_tokens, self.limits.max_model_len - length)
        if max_tokens < 1:
            return None
        found = [Trait.IMAGES] if images else []
        if length == 1:
            found.append(Trait.ONE_TOKEN)
        for trait, threshold in self.thresholds.items():
            reached = length if trait == Trait.CHUNKING else length + max_tokens - 1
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


def with_trait(request: Request, trait: Trait) -> Request:
    return replace(request, traits=(*request.traits, trait))


def _thresholds(config: "PretrainedConfig", limits: Limits) -> dict[Trait, int]:
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    chunk_size = limits.max_num_batched_tokens if limits.has_chunked_prefill else None
    lengths = {
        Trait.PAST_THE_WINDOW: _window(config),
        Trait.PAST_THE_ORIGINAL_CONTEXT: max(_original_contexts(rope_parameters), default=None),
        Trait.CHUNKING: chunk_size,
    }
    return {trait: length for trait, length in lengths.items() if length is not None}


def _window(config: "PretrainedConfig") -> int | None:
    layer_types = getattr(config, "layer_types", None)
    if layer_types and "chunked_attention" in layer_types:
        return config.attention_chunk_size
    if layer_types and "sliding_attention" not in layer_types:
        return None
    return getattr(config, "sliding_window", None) or None


def _original_contexts(parameters: Mapping[str, object]) -> Iterator[int]:
    """Find RoPE's original context lengths, which may be nested by the type of layer."""
    for name, value in parameters.items():
        if isinstance(value, Mapping):
            yield from _original_contexts(value)
        elif name == _ORIGINAL_CONTEXT and isinstance(value, int):
            yield value


def as_list(prompts: Prompt | Iterable[Prompt]) -> list[Prompt]:
    """Like `LLM.generate`, take one prompt or several."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed: list = list(prompts)
    is_one = bool(listed) and isinstance(listed[0], numbers.Integral)
    return [listed] if is_one else listed


def from_prompt(builder: WorkloadBuilder, name: str, prompt: Prompt) -> Request | Skipped:
    """Make a user's prompt a request, or say why the reference cannot follow it."""
    if not isinstance(prompt, Mapping):
        return _request(builder, name, prompt, [])
    if prompt.get("prompt_embeds") is not None:
        return Skipped(Reason.UNSUPPORTED, name, "the reference cannot be given prompt embeddings")
    if prompt.get("mm_processor_kwargs"):
        return Skipped(
            Reason.UNSUPPORTED,
            name,
            "the reference knows only the engine's own mm_processor_kwargs",
        )
    data = prompt.get("multi_modal_data") or {}
    if not isinstance(data, Mapping):
        raise InputError(f"the multi_modal_data of {name} is not a dictionary")
    given = data.get("image", [])
    images = list(given) if isinstance(given, list | tuple) else [given]
    if set(data) - {"image"} or not all(isinstance(image, Image) for image in images):
        return Skipped(Reason.UNSUPPORTED, name, "the reference reads only text and PIL images")
    token_ids = prompt.get("prompt_token_ids")
    content = prompt.get("prompt") if token_ids is None else token_ids
    return _request(builder, name, content, images, max_tokens_of(prompt, name))


def from_image(builder: WorkloadBuilder, name: str, image: Image) -> Request:
    if not isinstance(image, Image):
        raise InputError(f"{name} is a {type(image).__name__}, not a PIL image")
    _require_room(builder, name, [image])
    return _request(builder, name, builder.question_about([image]), [image])


def _request(
    builder: WorkloadBuilder,
    name: str,
    content: object,
    images: Sequence[Image],
    max_tokens: int | None = None,
) -> Request:
    _require_room(builder, name, images)
    prompt = content if images and isinstance(content, str) else _token_ids(builder, name, content)
    request = builder.request(name, prompt, max_tokens or _MAX_TOKENS, images)
    if request is None or request.max_tokens < (max_tokens or 1):
        wanted = f"for its max_tokens of {max_tokens:,} " if max_tokens else ""
        raise InputError(
            f"{name} has {builder.length_of(prompt, images):,} tokens, which leaves no room "
            f"{wanted}under the engine's {builder.limits.max_model_len:,} (--max-model-len)"
        )
    return request


def _require_room(builder: WorkloadBuilder, name: str, images: Sequence[Image]) -> None:
    if images and not builder.reads_images:
        raise InputError(f"{name} cannot be used: this model reads no images")
    if len(images) > builder.limits.max_images:
        raise InputError(
            f"{name} cannot be used: the engine takes {builder.limits.max_images} images "
            "in a request (--limit-mm-per-prompt)"
        )


def _token_ids(builder: WorkloadBuilder, name: str, content: object) -> tuple[int, ...]:
    if isinstance(content, str):
        if _SURROGATE.search(content):
            raise InputError(f"{name} is not valid Unicode")
        content = builder.encode(content)
    given = list(content) if isinstance(content, Iterable) else [content]
    tokens = tuple(int(token) for token in given if isinstance(token, numbers.Integral))
    if len(tokens) < len(given):
        raise InputError(f"{name} is neither text nor a list of token ids")
    if not tokens:
        raise InputError(f"{name} is empty")
    for token in tokens:
        if not 0 <= token < builder.vocab_size:
            raise InputError(
                f"{name} has the token {token}, outside the vocabulary of {builder.vocab_size:,}"
            )
    return tokens


def prose(num_words: int, seed: str) -> str:
    """Write at least that many words. With one seed, a shorter text starts a longer one."""
    generator = random.Random(seed)
    sentences: list[str] = []
    while len(sentences) * _MIN_WORDS < num_words:
        sentences += generator.sample(_SENTENCES, len(_SENTENCES))
    return " ".join(sentences)


def picture(width: int, height: int) -> Image:
    """Smooth patches of colour under fine grain, so that no two patches look alike."""
    generator = np.random.default_rng([width, height])
    coarse = generator.integers(0, 256, (height // 12, width // 12, 3), dtype=np.uint8)
    patches = fromarray(coarse).resize((width, height), Resampling.BICUBIC)
    grain = fromarray(generator.integers(0, 256, (height, width, 3), dtype=np.uint8))
    return blend(patches, grain, 0.2)
