"""Makes requests for one checkpoint and engine, from built-in material or from users' prompts.

The built-in text and pictures are the same in every run.
"""

import random
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_toy.errors import InputError
from vllm_toy.reference.media_files import Media
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.exchange import Limits, Request
from vllm_toy.verification.traits import Trait, traits_of_media

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from vllm_toy.reference.checkpoint import Checkpoint

_PLACEHOLDERS = ("image_token_id", "image_token_index", "video_token_id", "audio_token_id")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# Scoring a prompt takes the engine a row of logits for each token, which it has not reserved.
MAX_SCORED_PROMPT = 1100
# A wave, or the reason why there is none.
Step = list[Request] | Skipped
_LONGEST = 8500
_LONGEST_IF_GENTLE = 200
_QUICK = "--quick leaves that out"
_GENTLE = "a server gets only a few short requests, unless you pass --stress"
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


class WorkloadBuilder:
    """Makes requests that fit an engine's limits, and knows which paths each will take."""

    def __init__(self, checkpoint: "Checkpoint", limits: Limits, is_quick: bool = False) -> None:
        self.checkpoint = checkpoint
        self.limits = limits
        self.is_quick = is_quick
        # Why only a few short requests are sent, if so.
        self.why_small = _QUICK if is_quick else _GENTLE if limits.is_gentle else None
        # Of a request that the user has not asked for.
        self.longest = _LONGEST_IF_GENTLE if limits.is_gentle else _LONGEST
        # A connector may keep blocks from run to run, and some ignore the salt.
        self._run = secrets.token_hex(8) if limits.has_connector else ""
        text_config = checkpoint.config.get_text_config()
        self.vocab_size: int = text_config.vocab_size
        # For each trait that comes with length, the greatest length without it.
        self.thresholds = _thresholds(text_config, limits)
        self._placeholders = {getattr(checkpoint.config, name, None) for name in _PLACEHOLDERS}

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
        if self._run:  # Many texts start with the same sentence.
            usable[1:3] = random.Random(self.seed_of(seed)).choices(usable[1:], k=2)
        return tuple(usable[:length])

    def seed_of(self, name: str) -> str:
        return name + self._run

    def question_about(self, media: Sequence[Media]) -> tuple[int, ...] | str:
        reader = self.checkpoint.media_reader
        assert reader is not None
        return reader.question(QUESTION, media)

    def length_of(self, prompt: tuple[int, ...] | str, media: Sequence[Media]) -> int:
        """Count a prompt's tokens, with each image's."""
        if not media:
            return len(prompt)
        reader = self.checkpoint.media_reader
        assert reader is not None
        return reader.inputs(prompt, media)["input_ids"].shape[1]

    def request(
        self,
        name: str,
        prompt: tuple[int, ...] | str,
        max_tokens: int,
        media: Sequence[Media] = (),
    ) -> Request | None:
        """Make a request, or return None if the prompt leaves no room for a token."""
        length = self.length_of(prompt, media)
        max_tokens = min(max_tokens, self.limits.max_model_len - length)
        if max_tokens < 1:
            return None
        found = traits_of_media(media)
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
            scores_prompt=length <= MAX_SCORED_PROMPT and not self.limits.why_no_prompt_logprobs,
            media=tuple(media),
            traits=tuple(found),
        )

    def text(self, name: str, length: int, max_tokens: int) -> Request | None:
        return self.request(name, self.tokens(length, seed=name), max_tokens)

    def alone(self, name: str, length: int, max_tokens: int) -> Step:
        request = self.text(name, length, max_tokens)
        return self.too_long(name, length) if request is None else [request]

    def too_long(self, what: str, length: int) -> Skipped:
        return not_taken(what, self.why_not_as_long(length))

    def why_not_as_long(self, length: int) -> str:
        """Say why no built-in request has a prompt of so many tokens, and what would have."""
        limit = self.limits.max_model_len
        if length >= limit:
            return f"it needs over {length:,} tokens, and --max-model-len is {limit:,}"
        if self.limits.is_gentle:
            return _GENTLE
        return f"it needs over {length - 1:,} tokens; --context {length} would reach it"


def not_taken(path: str, why: str) -> Skipped:
    return Skipped(Reason.PATH_NOT_TAKEN, path, why)


def with_trait(request: Request, *traits: Trait) -> Request:
    return replace(request, traits=tuple(dict.fromkeys((*request.traits, *traits))))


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


def prose(num_words: int, seed: str) -> str:
    """Write at least that many words. With one seed, a shorter text starts a longer one."""
    generator = random.Random(seed)
    sentences: list[str] = []
    while len(sentences) * _MIN_WORDS < num_words:
        sentences += generator.sample(_SENTENCES, len(_SENTENCES))
    return " ".join(sentences)
