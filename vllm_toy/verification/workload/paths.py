"""The built-in requests that take tokens along the paths of the scheduler and the caches."""

import numbers
from collections.abc import Iterator
from dataclasses import replace

from vllm_toy.errors import InputError
from vllm_toy.verification.traits import Trait
from vllm_toy.verification.workload.builder import Step, WorkloadBuilder, not_taken, with_trait

_USUAL_BLOCK = 16
_USUAL_EDGE = 128  # The tile of most attention kernels, and Gaudi's smallest prompt bucket.
_LARGE_BLOCK = 256  # A hybrid model's blocks are so large that only the shared prefix fills one.
_MAX_LENGTH = 8500  # Of a request that the user has not asked for.
_CONTEXT_ANSWER = 8  # Tokens that are decoded after a long context.
_MAX_LENGTH_FOR_CHUNKING = 2048
_OVERSHOOT = 21  # More than a usual block, and no multiple of anything.


def path_steps(builder: WorkloadBuilder) -> Iterator[Step]:
    yield from _shared_prefix(builder)
    yield builder.alone("one token", 1, max_tokens=12)
    yield from _mixed_batch(builder)
    yield from _bucket_edge(builder)
    yield from _long_request(builder)


def _shared_prefix(builder: WorkloadBuilder) -> Iterator[Step]:
    """Send two prompts with one prefix, even without a prefix cache, so that runs compare."""
    limits = builder.limits
    length = limits.block_size * (2 if limits.block_size <= 2 * _USUAL_BLOCK else 1)
    if length > _MAX_LENGTH:
        gap = not_taken(
            Trait.CACHED_PREFIX,
            f"a block of {length:,} tokens takes too long to judge",
        )
    else:
        start = builder.tokens(length + 5, seed="prefix")
        other_end = builder.tokens(10, seed="suffix")[1:]
        first = builder.request("new prefix", start, 12)
        second = builder.request("shared prefix", start[:length] + other_end, 12)
        if first is not None and second is not None:
            yield [first]
            if limits.has_prefix_cache:
                second = replace(second, salt=first.salt, scores_prompt=False)
                second = with_trait(second, Trait.CACHED_PREFIX)
            else:
                yield not_taken(Trait.CACHED_PREFIX, "it needs --enable-prefix-caching")
            yield [second]
            return
        gap = builder.too_long(Trait.CACHED_PREFIX, length + len(other_end))
    yield gap
    yield builder.alone("plain", min(37, limits.max_model_len // 2), max_tokens=24)


def _mixed_batch(builder: WorkloadBuilder) -> Iterator[Step]:
    block = max(builder.limits.block_size, _USUAL_BLOCK)
    if block > _LARGE_BLOCK:
        yield not_taken(
            "lengths at a block's edge",
            f"blocks of {block:,} tokens take too long to judge",
        )
        block = _USUAL_BLOCK
    # The middle one ends first. That leaves a hole in the batch, and lets the last one in.
    early = [
        builder.text(f"batched, {length} tokens", length, max_tokens)
        for length, max_tokens in ((block - 1, 20), (block, 4), (block + 1, 16))
    ]
    late = builder.text("joining the batch", 27, 12)
    wave = [request for request in early if request is not None]
    if len(wave) < len(early):
        yield builder.too_long("lengths at a block's edge", block + 1)
    if builder.limits.max_num_seqs == 1:
        yield not_taken(Trait.BATCHING, "--max-num-seqs is 1")
    elif wave and late is not None:
        wave.append(with_trait(replace(late, joins_late=True), Trait.JOINING))
    else:
        yield builder.too_long(Trait.JOINING, 27)
    if wave:
        yield wave


def _bucket_edge(builder: WorkloadBuilder) -> Iterator[Step]:
    room = min(_USUAL_EDGE, builder.limits.max_model_len - 2)
    edges = [edge for edge in builder.limits.edges if _USUAL_BLOCK <= edge <= room]
    powers_of_two = [edge for edge in (32, 64, _USUAL_EDGE) if edge <= room]
    edge = max(edges or powers_of_two, default=32)
    yield builder.alone(f"a full bucket, {edge} tokens", edge, max_tokens=4)
    yield builder.alone(f"past a bucket, {edge + 1} tokens", edge + 1, max_tokens=6)


def _long_request(builder: WorkloadBuilder) -> Iterator[Step]:
    """Send one request that passes every threshold of length within reach."""
    limits = builder.limits
    within_reach: dict[Trait, int] = {}
    for trait, threshold in builder.thresholds.items():
        if trait == Trait.CHUNKING:
            continue
        if threshold + 2 > limits.max_model_len:
            yield builder.too_long(trait, threshold)
        elif threshold > _MAX_LENGTH:
            why = f"it needs over {threshold:,} tokens; --context {threshold + 1} would reach it"
            yield not_taken(trait, why)
        else:
            within_reach[trait] = threshold

    chunk_size = builder.thresholds.get(Trait.CHUNKING)
    affordable = max([_MAX_LENGTH_FOR_CHUNKING, *within_reach.values()])
    if not limits.has_chunked_prefill:
        yield not_taken(Trait.CHUNKING, "it needs --enable-chunked-prefill")
    elif chunk_size is None:
        why = "a server does not tell its --max-num-batched-tokens; add a prompt longer than that"
        yield not_taken(Trait.CHUNKING, why)
    elif chunk_size > min(affordable, limits.max_model_len - 2):
        why = f"chunks hold {chunk_size:,} tokens; --max-num-batched-tokens 256 would reach it"
        yield not_taken(Trait.CHUNKING, why)
    else:
        within_reach[Trait.CHUNKING] = chunk_size

    if within_reach:
        threshold = max(within_reach.values())
        length = max(threshold + 1, min(threshold + _OVERSHOOT, limits.max_model_len - 8))
        yield builder.alone(f"long, {length} tokens", length, max_tokens=8)


def long_context(builder: WorkloadBuilder, length: int) -> Step:
    limit = builder.limits.max_model_len
    if not isinstance(length, numbers.Integral) or isinstance(length, bool) or length < 1:
        raise InputError(f"the context must be a whole number of tokens above 0, not {length!r}")
    if length > limit:
        raise InputError(
            f"a context of {length:,} tokens is beyond the engine's {limit:,} (--max-model-len)"
        )
    if length + 2 > limit:  # The prefill gives the first token, so decoding takes two.
        length = max(1, limit - _CONTEXT_ANSWER)
    return builder.alone(f"context, {length} tokens", int(length), _CONTEXT_ANSWER)
