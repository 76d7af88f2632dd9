"""The requests that let an engine be compared with itself, where there is no reference.

A twin sends an answer's tokens again in the plainest way: as one prompt, alone, and with a salt of
its own. So it is the same for a request that was decoded, cached, batched, chunked or preempted.
"""

from collections.abc import Iterator
from dataclasses import replace

from vllm_toy.verification.exchange import (
    Client,
    Depth,
    Limits,
    Progress,
    Replies,
    Request,
    Watchdog,
    ask_all,
)
from vllm_toy.verification.workload.builder import WorkloadBuilder
from vllm_toy.verification.workload.plan import Workload

# These two differ in one token. How far that moves later logprobs bounds what rounding can do.
CONTROL = "control"
CHANGED_CONTROL = "control, with one token changed"
_CONTROL_LENGTH = 128
# Without prompt logprobs, a twin gives one position. An answer gets at most so many twins.
_MAX_CUTS = 6
_MAX_CUTS_IF_LONG = 4
_LONG = 512
_MORE_TOKENS = 8


def with_longer_answers(workload: Workload, limits: Limits) -> Workload:
    """Decode more, since only a stretch of positions counts. Requests still end in their order."""

    def longer(request: Request) -> Request:
        if not _can_have_a_twin(request, limits) or request.body is not None:
            return request
        room = limits.max_model_len - len(request.prompt)
        return replace(request, max_tokens=min(request.max_tokens + _MORE_TOKENS, room))

    return replace(workload, waves=tuple(tuple(map(longer, wave)) for wave in workload.waves))


def _can_have_a_twin(request: Request, limits: Limits) -> bool:
    """Whether token ids alone repeat it, and its logprobs are the model's own."""
    is_raw = limits.has_raw_logprobs and "structured_outputs" not in request.sampling
    return request.depth != Depth.NONE and not request.media and (is_raw or not request.sampling)


def with_twins(
    replies: Replies,
    client: Client,
    builder: WorkloadBuilder,
    watchdog: Watchdog,
    progress: Progress | None,
) -> Replies:
    """Send the two controls and the answers' twins, one at a time, and add what comes back."""
    if replies.is_engine_lost or not replies.answers:
        return replies
    twins = list(_controls(builder))
    for answer in (x for x in replies.answers if _can_have_a_twin(x.request, builder.limits)):
        name = answer.request.name
        twins += _prompts(builder, f"{name}, as a prompt", name, answer.fed, len(answer.prompt))
    workload = Workload(tuple((twin,) for twin in twins), (), builder.vocab_size)
    more = ask_all(client, workload, watchdog, progress, "Sending the answers back as prompts")
    return Replies(replies.answers + more.answers, replies.gaps + more.gaps, more.is_engine_lost)


def _controls(builder: WorkloadBuilder) -> Iterator[Request]:
    length = min(_CONTROL_LENGTH, builder.limits.max_model_len - 1)
    tokens = builder.tokens(length, seed=CONTROL)
    middle = length // 2
    other = next((x for x in tokens[middle:] if x != tokens[middle]), tokens[0])
    changed = (*tokens[:middle], other, *tokens[middle + 1 :])
    for name, each in ((CONTROL, tokens), (CHANGED_CONTROL, changed)):
        yield from _prompts(builder, name, name, each, first_compared_in_control(length) + 1)


def first_compared_in_control(length: int) -> int:
    """The first position that counts. Those just after the change move for good reason."""
    return length * 3 // 4


def _prompts(
    builder: WorkloadBuilder, name: str, twin_of: str, tokens: tuple[int, ...], shortest: int
) -> Iterator[Request]:
    """Ask for the logprobs along `tokens`, or else after a few starts of at least `shortest`."""
    whole = builder.request(name, tokens, 1)
    if whole is None:
        return
    lengths = {len(tokens)}
    if not whole.scores_prompt:
        steps = (_MAX_CUTS if len(tokens) <= _LONG else _MAX_CUTS_IF_LONG) - 1
        lengths |= {shortest + (len(tokens) - shortest) * step // steps for step in range(steps)}
    for length in sorted(lengths):
        request = builder.request(f"{name} of {length} tokens", tokens[:length], 1)
        if request is not None:
            yield replace(request, twin_of=twin_of, scores_prompt=whole.scores_prompt)
