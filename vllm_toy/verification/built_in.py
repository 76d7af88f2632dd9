"""The built-in workload: few tokens, along the paths where ports break.

Most requests run alone, so that a failure can be tied to the one thing that sets them apart.
"""

from collections.abc import Iterator
from dataclasses import replace

from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification import material, traits
from vllm_toy.verification.drafting import Drafter, with_trait
from vllm_toy.verification.exchange import Request

# A wave, or the reason why there is none.
Step = list[Request] | Skipped

_USUAL_BLOCK = 16
_USUAL_EDGE = 128  # The tile of most attention kernels, and Gaudi's smallest prompt bucket.
_LARGE_BLOCK = 256  # A hybrid model's blocks are so large that only the shared prefix fills one.
# The reference makes several passes over every token, on the CPU.
_MAX_LENGTH = 8500
_MAX_LENGTH_FOR_CHUNKING = 2048
_OVERSHOOT = 21  # More than a usual block, and no multiple of anything.


def steps(drafter: Drafter) -> Iterator[Step]:
    yield from _shared_prefix(drafter)
    yield _alone(drafter, "one token", 1, max_tokens=12)
    yield from _mixed_batch(drafter)
    yield from _bucket_edge(drafter)
    yield from _long_request(drafter)
    if drafter.reads_images:
        yield from _images(drafter)


def _too_long(drafter: Drafter, what: str, length: int) -> Skipped:
    limit = drafter.limits.max_model_len
    return Skipped(
        Reason.PATH_NOT_TAKEN,
        what,
        f"it needs over {length:,} tokens, and --max-model-len is {limit:,}",
    )


def _text(drafter: Drafter, name: str, length: int, max_tokens: int) -> Request | None:
    return drafter.request(name, drafter.tokens(length, seed=name), max_tokens)


def _alone(drafter: Drafter, name: str, length: int, max_tokens: int) -> Step:
    request = _text(drafter, name, length, max_tokens)
    return _too_long(drafter, name, length) if request is None else [request]


def _shared_prefix(drafter: Drafter) -> Iterator[Step]:
    """The pair is sent even without a prefix cache, so that runs with and without one compare."""
    limits = drafter.limits
    length = limits.block_size * (2 if limits.block_size <= 2 * _USUAL_BLOCK else 1)
    if length > _MAX_LENGTH:
        gap = Skipped(
            Reason.PATH_NOT_TAKEN,
            traits.CACHED_PREFIX,
            f"a block of {length:,} tokens takes too long to judge",
        )
    else:
        start = drafter.tokens(length + 5, seed="prefix")
        other_end = drafter.tokens(10, seed="suffix")[1:]
        first = drafter.request("new prefix", start, 12)
        second = drafter.request("shared prefix", start[:length] + other_end, 12)
        if first is not None and second is not None:
            yield [first]
            if limits.has_prefix_cache:
                second = replace(second, salt=first.salt, scores_prompt=False)
                second = with_trait(second, traits.CACHED_PREFIX)
            else:
                yield Skipped(
                    Reason.PATH_NOT_TAKEN, traits.CACHED_PREFIX, "it needs --enable-prefix-caching"
                )
            yield [second]
            return
        gap = _too_long(drafter, traits.CACHED_PREFIX, length + len(other_end))
    yield gap
    yield _alone(drafter, "plain", min(37, limits.max_model_len // 2), max_tokens=24)


def _mixed_batch(drafter: Drafter) -> Iterator[Step]:
    block = max(drafter.limits.block_size, _USUAL_BLOCK)
    if block > _LARGE_BLOCK:
        yield Skipped(
            Reason.PATH_NOT_TAKEN,
            "lengths at a block's edge",
            f"blocks of {block:,} tokens take too long to judge",
        )
        block = _USUAL_BLOCK
    # The middle one ends first. That leaves a hole in the batch, and lets the last one in.
    early = [
        _text(drafter, f"batched, {length} tokens", length, max_tokens)
        for length, max_tokens in ((block - 1, 20), (block, 4), (block + 1, 16))
    ]
    late = _text(drafter, "joining the batch", 27, 12)
    wave = [request for request in early if request is not None]
    if len(wave) < len(early):
        yield _too_long(drafter, "lengths at a block's edge", block + 1)
    if drafter.limits.max_num_seqs == 1:
        yield Skipped(Reason.PATH_NOT_TAKEN, traits.BATCHING, "--max-num-seqs is 1")
    elif wave and late is not None:
        wave.append(with_trait(replace(late, joins_late=True), traits.JOINING))
    else:
        yield _too_long(drafter, traits.JOINING, 27)
    if wave:
        yield wave


def _bucket_edge(drafter: Drafter) -> Iterator[Step]:
    room = min(_USUAL_EDGE, drafter.limits.max_model_len - 2)
    edges = [edge for edge in drafter.limits.edges if _USUAL_BLOCK <= edge <= room]
    powers_of_two = [edge for edge in (32, 64, _USUAL_EDGE) if edge <= room]
    edge = max(edges or powers_of_two, default=32)
    yield _alone(drafter, f"a full bucket, {edge} tokens", edge, max_tokens=4)
    yield _alone(drafter, f"past a bucket, {edge + 1} tokens", edge + 1, max_tokens=6)


def _long_request(drafter: Drafter) -> Iterator[Step]:
    """One request passes every threshold that is within reach."""
    limits = drafter.limits
    within_reach: dict[str, int] = {}
    for trait, threshold in drafter.thresholds.items():
        if trait == traits.CHUNKING:
            continue
        if threshold + 2 > limits.max_model_len:
            yield _too_long(drafter, trait, threshold)
        elif threshold > _MAX_LENGTH:
            why = f"it needs over {threshold:,} tokens, which is slow to judge; add such a prompt"
            yield Skipped(Reason.PATH_NOT_TAKEN, trait, why)
        else:
            within_reach[trait] = threshold

    chunk_size = drafter.thresholds.get(traits.CHUNKING)
    affordable = max([_MAX_LENGTH_FOR_CHUNKING, *within_reach.values()])
    if not limits.has_chunked_prefill:
        yield Skipped(Reason.PATH_NOT_TAKEN, traits.CHUNKING, "it needs --enable-chunked-prefill")
    elif chunk_size is None:
        why = "a server does not tell its --max-num-batched-tokens; add a prompt longer than that"
        yield Skipped(Reason.PATH_NOT_TAKEN, traits.CHUNKING, why)
    elif chunk_size > min(affordable, limits.max_model_len - 2):
        why = f"chunks hold {chunk_size:,} tokens; --max-num-batched-tokens 256 would reach it"
        yield Skipped(Reason.PATH_NOT_TAKEN, traits.CHUNKING, why)
    else:
        within_reach[traits.CHUNKING] = chunk_size

    if within_reach:
        threshold = max(within_reach.values())
        length = max(threshold + 1, min(threshold + _OVERSHOOT, limits.max_model_len - 8))
        yield _alone(drafter, f"long, {length} tokens", length, max_tokens=8)


def _images(drafter: Drafter) -> Iterator[Step]:
    max_images = drafter.limits.max_images
    if max_images == 0:
        yield Skipped(Reason.PATH_NOT_TAKEN, traits.IMAGES, "none can be sent to this engine")
        return
    if max_images == 1:
        yield Skipped(
            Reason.PATH_NOT_TAKEN,
            "unequal images in one request",
            "the model or --limit-mm-per-prompt allows one",
        )
    images = [material.picture(*size) for size in material.PICTURE_SIZES[:max_images]]
    prompt = drafter.question_about(images)
    request = drafter.request("images", prompt, 8, images)
    if request is None:
        yield _too_long(drafter, traits.IMAGES, drafter.length_of(prompt, images))
    else:
        yield [request]
