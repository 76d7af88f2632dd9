"""What is asked of an engine or a server, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

# Is told the step's title, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]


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
