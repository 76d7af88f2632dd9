"""What is asked of an engine or a server, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_toy.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

# Is told the step's title, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]


# Fields of an OpenAI request that change its answer, each with the value at which it does not.
_NEUTRAL_SETTINGS: dict[str, object] = {
    **dict.fromkeys(("temperature", "min_p", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("top_p", "repetition_penalty", "length_penalty", "n", "best_of"), 1),
    **dict.fromkeys(("top_k", "stop", "stop_token_ids", "min_tokens", "logit_bias", "bad_words")),
    **dict.fromkeys(("allowed_token_ids", "response_format", "structured_outputs", "suffix")),
    **dict.fromkeys(("use_beam_search", "truncate_prompt_tokens", "sampling_params", "tools")),
    **dict.fromkeys(("messages", "max_completion_tokens", "max_new_tokens", "lora_request")),
    "add_special_tokens": True,
}


def max_tokens_of(fields: Mapping[str, object], name: str) -> int | None:
    """Of a user's request. Any other setting that would change its answer is refused by name."""
    settings = [
        field
        for field, neutral in _NEUTRAL_SETTINGS.items()
        if fields.get(field) not in (None, [], {}, neutral)
    ]
    if settings:
        raise InputError(
            f"{name} sets {', '.join(settings)}, which verify cannot apply: it sends the prompt "
            "as it is, and decodes greedily. Leave that out"
        )
    max_tokens = fields.get("max_tokens")
    if max_tokens is None or (type(max_tokens) is int and max_tokens > 0):
        return max_tokens
    raise InputError(f"the max_tokens of {name} must be a whole number above 0")


@dataclass(frozen=True, eq=False)
class Request:
    name: str  # Unique, and fit to show.
    prompt: tuple[int, ...] | str  # Text, with the processor's placeholders, only with images.
    max_tokens: int
    salt: str  # Requests with the same `cache_salt` may share a prefix.
    scores_prompt: bool = True  # Asking for `prompt_logprobs` skips the prefix cache.
    images: tuple["Image", ...] = ()
    traits: tuple[str, ...] = ()  # The paths that it is meant to take.
    joins_late: bool = False  # It is sent once another of its wave has finished.
    batch_size: int = 1  # How many requests are in flight together with it, itself included.


# Requests that are sent together. The next wave waits for them to finish.
Wave = Sequence[Request]


@dataclass(frozen=True, eq=False)
class Answer:
    request: Request
    prompt: tuple[int, ...]  # As the engine ran it, with each image's tokens.
    generated: tuple[int, ...]  # Greedily.
    # The likeliest successors of the token at each position, as {token id: logprob}.
    logprobs: dict[int, dict[int, float]]
    num_cached: int = 0  # Prompt tokens that came from the prefix cache.
    request_id: str = ""  # The scheduler's id starts with it, and may have a suffix.

    @property
    def fed(self) -> tuple[int, ...]:
        """The tokens that went through the model."""
        return self.prompt + self.generated[:-1]
