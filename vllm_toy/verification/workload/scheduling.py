"""The built-in requests that keep the scheduler busy: batches, full steps and interruptions."""

import math
from collections.abc import Iterator
from dataclasses import replace

from vllm_toy.text import counted
from vllm_toy.verification.exchange import LARGEST_STEP, Depth, Request
from vllm_toy.verification.traits import Trait
from vllm_toy.verification.workload.builder import Step, WorkloadBuilder, not_taken, with_trait
from vllm_toy.verification.workload.lengths import (
    USUAL_BLOCK,
    drafted,
    long_request,
    short_lengths,
    short_request,
    unscored,
)

_LARGE_BLOCK = 256  # A hybrid model's blocks are so large that only the shared prefix fills one.
_WIDEST = 256
_MOST_JUDGED = 40  # Of the requests in the wide batch.
_WAITING = 3
_FEW_SLOTS = 8
_RAGGED = (13, 22, 35)
_CHUNKS = (19, 26)  # The tokens of one prompt on each side of a step's end.
_NO_CHUNKS = "it needs --enable-chunked-prefill"
_INTERRUPTED = (5, 21, 38)


def scheduling_steps(builder: WorkloadBuilder) -> Iterator[Step]:
    yield from _mixed_batch(builder)
    if builder.why_small is not None:
        if builder.limits.max_num_seqs > 1:
            yield not_taken(Trait.WIDE_BATCH, builder.why_small)
        has_chunks = builder.limits.has_chunked_prefill
        yield not_taken(Trait.CHUNKING, builder.why_small if has_chunks else _NO_CHUNKS)
        yield not_taken(Trait.PREEMPTION, builder.why_small)
        return
    yield from _interruption(builder)
    yield from _wide_batch(builder)


def _mixed_batch(builder: WorkloadBuilder) -> Iterator[Step]:
    block = max(builder.limits.block_size, USUAL_BLOCK)
    if block > min(_LARGE_BLOCK, builder.longest - 1):
        yield not_taken("lengths at a block's edge", builder.why_not_as_long(block + 1))
        block = USUAL_BLOCK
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


def _interruption(builder: WorkloadBuilder) -> Iterator[Step]:
    """Cancel a running request and preempt the others. A new one then takes a freed slot."""
    limits = builder.limits
    if not limits.can_interrupt:
        why = "verify interrupts only an engine that it has to itself"
        yield not_taken(Trait.PREEMPTION, why)
        return
    max_tokens = 7 + 3 * limits.num_drafts  # They must outlast a few steps.
    lengths = [x for x in _INTERRUPTED if x + max_tokens <= limits.max_model_len]
    if not lengths:
        yield builder.too_long(Trait.PREEMPTION, _INTERRUPTED[0] + max_tokens)
        return
    wave = []
    for length in lengths[: max(1, limits.max_num_seqs - 1)]:
        request = builder.text(f"preempted, {length} tokens", length, max_tokens)
        assert request is not None
        wave.append(with_trait(unscored(drafted(builder, request)), Trait.PREEMPTION))
    wave[-1] = replace(wave[-1], depth=Depth.PARTS)
    cancelled = builder.text("cancelled", lengths[-1], max_tokens)
    successor = builder.text("after a cancelled request", 3, 4)
    assert cancelled is not None
    assert successor is not None
    wave.insert(1, with_trait(unscored(cancelled, Depth.NONE), Trait.CANCELLED))
    yield [*wave, with_trait(replace(unscored(successor), joins_late=True), Trait.JOINING)]


def _wide_batch(builder: WorkloadBuilder) -> Iterator[Step]:
    """Fill the first step to the last token and the last slot, with more requests waiting.

    Judged requests stand among fillers, which only take up room. The step ends inside a prompt.
    """
    limits = builder.limits
    slots = min(limits.max_num_seqs, _WIDEST)
    if limits.max_num_seqs > slots:
        yield not_taken(f"batches of over {slots} requests", "the workload has none")
    long = long_request(builder)
    step_size = limits.max_num_batched_tokens if limits.has_chunked_prefill else None
    chunked = builder.text("chunked by a full step", sum(_CHUNKS), 4)
    why = _why_no_full_step(builder, slots) if chunked else "its prompts are too short"
    if why is not None:
        yield not_taken(Trait.CHUNKING, why)
        step_size = None

    first: list[Request] = []
    # Where the long request fits into the step, it saves that many tokens of filler.
    if long is not None and step_size and slots > _FEW_SLOTS and 2 * len(long.prompt) < step_size:
        first.append(long)
    elif long is not None:
        yield [long]
    judged = list(_judged_in_the_batch(builder))
    count = min(len(judged) - _WAITING, slots // 2)
    if step_size:
        room = step_size - _CHUNKS[0] - sum(len(x.prompt) for x in first)
        # One slot is the chunked prompt's. Another lets a new prompt start beside its rest.
        free = slots - len(first) - 1 - (slots > _FEW_SLOTS)
        while count and (
            sum(len(x.prompt) for x in judged[:count]) > room // 2
            or (free - count) * (limits.max_model_len - 2) < room
        ):
            count -= 1
        room -= sum(len(x.prompt) for x in judged[:count])
        num_fillers = min(free - count, room)
    else:
        room = num_fillers = slots - count
    running = _spread(judged[:count], list(filler_requests(builder, num_fillers, room)))
    if step_size and chunked is not None:
        running.append(with_trait(unscored(drafted(builder, chunked), Depth.PARTS), Trait.CHUNKING))
    waiting = judged[count:][: max(2, slots)]
    yield [with_trait(x, Trait.WIDE_BATCH) for x in (*first, *running, *waiting)]


def _why_no_full_step(builder: WorkloadBuilder, slots: int) -> str | None:
    limits = builder.limits
    step_size = limits.max_num_batched_tokens
    if not limits.has_chunked_prefill:
        return _NO_CHUNKS
    if step_size is None:
        return "a server does not tell its --max-num-batched-tokens; pass it"
    room = (slots - 1 - (slots > _FEW_SLOTS)) * (limits.max_model_len - 2)
    if step_size > min(LARGEST_STEP, room + _CHUNKS[0]):
        return (
            f"a step holds {step_size:,} tokens; a smaller --max-num-batched-tokens would reach it"
        )
    return "a step is too small to share" if step_size <= _CHUNKS[0] else None


def _judged_in_the_batch(builder: WorkloadBuilder) -> Iterator[Request]:
    """Mostly repeat the short prompts, since equal tokens share one run of the reference."""
    ragged = (builder.text(f"ragged, {length} tokens", length, 6) for length in _RAGGED)
    others = [request for request in ragged if request is not None]
    lengths = short_lengths(builder)
    for number in range(_MOST_JUDGED):
        if number % 4 == 1 and others:
            request = others.pop()
        else:
            # One more in each round, so that no power of two separates equal prompts.
            length = lengths[(number + number // len(lengths)) % len(lengths)]
            request = short_request(builder, length)
        max_tokens = max(1, request.max_tokens - number % 3)
        name = f"request {number + 1} of a wide batch, {counted(len(request.prompt), 'token')}"
        yield replace(unscored(drafted(builder, request)), name=name, max_tokens=max_tokens)


def filler_requests(builder: WorkloadBuilder, count: int, num_tokens: int) -> Iterator[Request]:
    """Yield requests whose prompts have so many tokens in all, if they can hold them."""
    num_tokens = min(num_tokens, count * (builder.limits.max_model_len - 2))
    text = builder.tokens(num_tokens, seed="filler") if count else ()
    for number in range(count):
        tokens = text[num_tokens * number // count : num_tokens * (number + 1) // count]
        request = builder.request(f"filler {number + 1}", tokens, 2)
        assert request is not None
        yield unscored(request, Depth.NONE)


def _spread(judged: list[Request], fillers: list[Request]) -> list[Request]:
    """Place the judged requests evenly. The last slot gets one, whose parts are judged too."""
    wave = list(fillers)
    total = len(judged) + len(fillers)
    for number, request in enumerate(judged, 1):
        depth = Depth.PARTS if number == len(judged) else request.depth
        wave.insert(math.ceil(number * total / len(judged)) - 1, replace(request, depth=depth))
    return wave
