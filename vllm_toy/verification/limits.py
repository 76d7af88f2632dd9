"""The sizes at which an engine changes its path."""

from dataclasses import dataclass

NUM_LOGPROBS = 20  # The most that vLLM gives by default.
MIN_LOGPROBS = 5  # Fewer are too few to judge a token by.
MINUS_INFINITY = -9999.0  # As a server spells that logprob.
DEFAULT_TIMEOUT = 120.0  # Seconds without a token, after which an engine has stalled.


@dataclass(frozen=True)
class Limits:
    """The defaults stand for what a server does not tell."""

    max_model_len: int
    block_size: int = 16
    max_num_batched_tokens: int | None = None  # Longer prompts are chunked. None if not known.
    has_chunked_prefill: bool = True
    max_num_seqs: int = 256
    has_prefix_cache: bool = True
    max_images: int = 0  # In one request.
    why_no_prompt_logprobs: str | None = None  # If no request may ask for them.
    edges: tuple[int, ...] = ()  # The numbers of tokens that a step is padded to.
