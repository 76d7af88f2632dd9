"""The paths that a request can take. Each name completes "the failing requests share ..."."""

from vllm_toy.verification.exchange import Answer

BATCHING = "batching"
JOINING = "a prefill beside running requests"
CACHED_PREFIX = "a cached prefix"
CHUNKING = "chunked prefill"
REUSED_SLOT = "a reused slot"
ONE_TOKEN = "a prompt of one token"
PAST_THE_WINDOW = "a length past the sliding window"
PAST_THE_ORIGINAL_CONTEXT = "a length past the original context"
IMAGES = "images"


def traits_of(answer: Answer) -> tuple[str, ...]:
    """Only the answer says whether a prefix did come from the cache."""
    traits = [trait for trait in answer.request.traits if trait != CACHED_PREFIX]
    if answer.num_cached > 0:
        traits.append(CACHED_PREFIX)
    return tuple(traits)
