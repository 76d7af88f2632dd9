"""What `verify` asks of an engine: the built-in requests, and the user's.

The built-in ones send few tokens along the paths where ports break. Most run alone, so that a
failure can be tied to the one thing that sets them apart.
"""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from PIL.Image import Image

from vllm_toy.errors import InputError
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.builder import (
    PICTURE_SIZES,
    Prompt,
    WorkloadBuilder,
    as_list,
    from_image,
    from_prompt,
    picture,
    with_trait,
)
from vllm_toy.verification.estimate import RequestSize
from vllm_toy.verification.exchange import Limits, Request, Wave
from vllm_toy.verification.traits import Trait

if TYPE_CHECKING:
    from vllm_toy.reference.checkpoint import Checkpoint

PREEMPTION = Skipped(
    Reason.PATH_NOT_TAKEN, "preemption and cancelled requests", "the workload causes neither"
)
# A wave, or the reason why there is none.
Step = list[Request] | Skipped
_USUAL_BLOCK = 16
_USUAL_EDGE = 128  # The tile of most attention kernels, and Gaudi's smallest prompt bucket.
_LARGE_BLOCK = 256  # A hybrid model's blocks are so large that only the shared prefix fills one.
_MAX_LENGTH = 8500  # Of a request that the user has not asked for.
_CONTEXT_ANSWER = 8  # Tokens that are decoded after a long context.
_MAX_LENGTH_FOR_CHUNKING = 2048
_OVERSHOOT = 21  # More than a usual block, and no multiple of anything.


@dataclass(frozen=True)
class Workload:
    waves: tuple[Wave, ...]
    left_out: tuple[Skipped, ...]  # The paths that no request takes.
    vocab_size: int

    @property
    def sizes(self) -> tuple[RequestSize, ...]:
        requests = itertools.chain(*self.waves)
        return tuple(RequestSize(x.rough_length, x.max_tokens) for x in requests)


def build_workload(
    checkpoint: "Checkpoint",
    limits: Limits,
    prompts: Prompt | Iterable[Prompt] | None = None,
    images: Sequence[Image] = (),
    also_built_in: bool = False,
    context: int | None = None,
) -> Workload:
    """Plan the requests. `prompts` replace the built-in ones, unless `also_built_in`.

    `context` adds a prompt of that many tokens.
    """
    builder = WorkloadBuilder(checkpoint, limits)
    listed = [] if prompts is None else as_list(prompts)
    steps = list(_users_steps(builder, listed, images))
    if context is not None:  # It goes last, when the engine's pace is known and least is at stake.
        steps.append(_long_context(builder, context))
    if prompts is None or also_built_in:
        steps = [*_built_in_steps(builder), *steps]
    elif not steps:
        raise InputError("there are no prompts. Pass None for the built-in ones")
    else:
        steps += _left_to_the_user(builder)

    waves: list[Wave] = []
    for wave in steps:
        if isinstance(wave, Skipped):
            continue
        if len(wave) > 1 and limits.max_num_seqs > 1:
            wave = [with_trait(request, Trait.BATCHING) for request in wave]
            size = min(sum(not request.joins_late for request in wave), limits.max_num_seqs)
            wave = [replace(request, batch_size=size) for request in wave]
        if waves:
            wave = [with_trait(request, Trait.REUSED_SLOT) for request in wave]
        waves.append(tuple(wave))
    taken = {trait for wave in waves for request in wave for trait in request.traits}
    gaps = [step for step in steps if isinstance(step, Skipped) and step.what not in taken]
    return Workload(tuple(waves), (*gaps, *_unscored_prompts(waves, limits)), builder.vocab_size)


def _left_to_the_user(builder: WorkloadBuilder) -> Iterator[Skipped]:
    """List the paths that the built-in requests would have taken."""
    paths = [Trait.BATCHING, *builder.thresholds]
    if builder.limits.has_prefix_cache:
        paths.append(Trait.CACHED_PREFIX)
    return (_not_taken(path, "none of the given prompts took that path") for path in paths)


def _unscored_prompts(waves: Sequence[Wave], limits: Limits) -> Iterator[Skipped]:
    if limits.why_no_prompt_logprobs is not None:
        yield Skipped(Reason.NO_LOGPROBS, "the logprobs of prompts", limits.why_no_prompt_logprobs)
        return
    why = "for so many tokens they could exhaust the engine's memory; those of its answer count"
    for request in itertools.chain(*waves):
        if not request.scores_prompt and Trait.CACHED_PREFIX not in request.traits:
            yield Skipped(
                Reason.NO_LOGPROBS, f"the logprobs within the prompt of {request.name!r}", why
            )


def _users_steps(
    builder: WorkloadBuilder, prompts: Sequence[Prompt], images: Sequence[Image]
) -> Iterator[Step]:
    """Send the user's texts as one batch, and each request with images alone."""
    texts: list[Request] = []
    for number, prompt in enumerate(prompts, 1):
        request = from_prompt(builder, f"prompt {number}", prompt)
        if isinstance(request, Skipped):
            yield request
        elif request.images:
            yield [request]
        else:
            texts.append(request)
    if texts:
        yield texts
    for number, image in enumerate(images, 1):
        yield [from_image(builder, f"image {number}", image)]


def _built_in_steps(builder: WorkloadBuilder) -> Iterator[Step]:
    yield from _shared_prefix(builder)
    yield _alone(builder, "one token", 1, max_tokens=12)
    yield from _mixed_batch(builder)
    yield from _bucket_edge(builder)
    yield from _long_request(builder)
    if builder.reads_images:
        yield from _images(builder)


def _not_taken(path: str, why: str) -> Skipped:
    return Skipped(Reason.PATH_NOT_TAKEN, path, why)


def _too_long(builder: WorkloadBuilder, what: str, length: int) -> Skipped:
    limit = builder.limits.max_model_len
    return _not_taken(
        what,
        f"it needs over {length:,} tokens, and --max-model-len is {limit:,}",
    )


def _text(builder: WorkloadBuilder, name: str, length: int, max_tokens: int) -> Request | None:
    return builder.request(name, builder.tokens(length, seed=name), max_tokens)


def _alone(builder: WorkloadBuilder, name: str, length: int, max_tokens: int) -> Step:
    request = _text(builder, name, length, max_tokens)
    return _too_long(builder, name, length) if request is None else [request]


def _shared_prefix(builder: WorkloadBuilder) -> Iterator[Step]:
    """Send two prompts with one prefix, even without a prefix cache, so that runs compare."""
    limits = builder.limits
    length = limits.block_size * (2 if limits.block_size <= 2 * _USUAL_BLOCK else 1)
    if length > _MAX_LENGTH:
        gap = _not_taken(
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
                yield _not_taken(Trait.CACHED_PREFIX, "it needs --enable-prefix-caching")
            yield [second]
            return
        gap = _too_long(builder, Trait.CACHED_PREFIX, length + len(other_end))
    yield gap
    yield _alone(builder, "plain", min(37, limits.max_model_len // 2), max_tokens=24)


def _mixed_batch(builder: WorkloadBuilder) -> Iterator[Step]:
    block = max(builder.limits.block_size, _USUAL_BLOCK)
    if block > _LARGE_BLOCK:
        yield _not_taken(
            "lengths at a block's edge",
            f"blocks of {block:,} tokens take too long to judge",
        )
        block = _USUAL_BLOCK
    # The middle one ends first. That leaves a hole in the batch, and lets the last one in.
    early = [
        _text(builder, f"batched, {length} tokens", length, max_tokens)
        for length, max_tokens in ((block - 1, 20), (block, 4), (block + 1, 16))
    ]
    late = _text(builder, "joining the batch", 27, 12)
    wave = [request for request in early if request is not None]
    if len(wave) < len(early):
        yield _too_long(builder, "lengths at a block's edge", block + 1)
    if builder.limits.max_num_seqs == 1:
        yield _not_taken(Trait.BATCHING, "--max-num-seqs is 1")
    elif wave and late is not None:
        wave.append(with_trait(replace(late, joins_late=True), Trait.JOINING))
    else:
        yield _too_long(builder, Trait.JOINING, 27)
    if wave:
        yield wave


def _bucket_edge(builder: WorkloadBuilder) -> Iterator[Step]:
    room = min(_USUAL_EDGE, builder.limits.max_model_len - 2)
    edges = [edge for edge in builder.limits.edges if _USUAL_BLOCK <= edge <= room]
    powers_of_two = [edge for edge in (32, 64, _USUAL_EDGE) if edge <= room]
    edge = max(edges or powers_of_two, default=32)
    yield _alone(builder, f"a full bucket, {edge} tokens", edge, max_tokens=4)
    yield _alone(builder, f"past a bucket, {edge + 1} tokens", edge + 1, max_tokens=6)


def _long_request(builder: WorkloadBuilder) -> Iterator[Step]:
    """Send one request that passes every threshold of length within reach."""
    limits = builder.limits
    within_reach: dict[Trait, int] = {}
    for trait, threshold in builder.thresholds.items():
        if trait == Trait.CHUNKING:
            continue
        if threshold + 2 > limits.max_model_len:
            yield _too_long(builder, trait, threshold)
        elif threshold > _MAX_LENGTH:
            why = f"it needs over {threshold:,} tokens; --context {threshold + 1} would reach it"
            yield _not_taken(trait, why)
        else:
            within_reach[trait] = threshold

    chunk_size = builder.thresholds.get(Trait.CHUNKING)
    affordable = max([_MAX_LENGTH_FOR_CHUNKING, *within_reach.values()])
    if not limits.has_chunked_prefill:
        yield _not_taken(Trait.CHUNKING, "it needs --enable-chunked-prefill")
    elif chunk_size is None:
        why = "a server does not tell its --max-num-batched-tokens; add a prompt longer than that"
        yield _not_taken(Trait.CHUNKING, why)
    elif chunk_size > min(affordable, limits.max_model_len - 2):
        why = f"chunks hold {chunk_size:,} tokens; --max-num-batched-tokens 256 would reach it"
        yield _not_taken(Trait.CHUNKING, why)
    else:
        within_reach[Trait.CHUNKING] = chunk_size

    if within_reach:
        threshold = max(within_reach.values())
        length = max(threshold + 1, min(threshold + _OVERSHOOT, limits.max_model_len - 8))
        yield _alone(builder, f"long, {length} tokens", length, max_tokens=8)


def _long_context(builder: WorkloadBuilder, length: int) -> Step:
    limit = builder.limits.max_model_len
    if not isinstance(length, numbers.Integral) or isinstance(length, bool) or length < 1:
        raise InputError(f"the context must be a whole number of tokens above 0, not {length!r}")
    if length > limit:
        raise InputError(
            f"a context of {length:,} tokens is beyond the engine's {limit:,} (--max-model-len)"
        )
    if length + 2 > limit:  # The prefill gives the first token, so decoding takes two.
        length = max(1, limit - _CONTEXT_ANSWER)
    return _alone(builder, f"context, {length} tokens", int(length), _CONTEXT_ANSWER)


def _images(builder: WorkloadBuilder) -> Iterator[Step]:
    max_images = builder.limits.max_images
    if max_images == 0:
        yield _not_taken(Trait.IMAGES, "none can be sent to this engine")
        return
    if max_images == 1:
        yield _not_taken(
            "unequal images in one request",
            "the model or --limit-mm-per-prompt allows one",
        )
    images = [picture(*size) for size in PICTURE_SIZES[:max_images]]
    prompt = builder.question_about(images)
    request = builder.request("images", prompt, 8, images)
    if request is None:
        yield _too_long(builder, Trait.IMAGES, builder.length_of(prompt, images))
    else:
        yield [request]
