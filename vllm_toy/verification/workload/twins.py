"""The requests that let an engine be compared with itself, where there is no reference.

A twin sends an answer's tokens again in the plainest way: as one prompt, alone, and with a salt of
its own. So it is the same for a request that was decoded, cached, batched, chunked or preempted.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm_toy.verification.exchange import Answer, Depth, Request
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


def can_have_a_twin(answer: Answer) -> bool:
    """Whether token ids alone repeat it, and its logprobs are the model's own."""
    request = answer.request
    is_plain = not request.media and not request.sampling and request.twin_of is None
    return is_plain and request.depth != Depth.NONE and bool(answer.logprobs)


def twin_workload(builder: WorkloadBuilder, answers: Sequence[Answer]) -> Workload:
    """Plan the twins of these answers, and the two controls. Each is a wave by itself."""
    twins = list(_controls(builder))
    for answer in filter(can_have_a_twin, answers):
        name = answer.request.name
        twins += _prompts(builder, f"{name}, as a prompt", name, answer.fed, len(answer.prompt))
    return Workload(tuple((twin,) for twin in twins), (), builder.vocab_size)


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
