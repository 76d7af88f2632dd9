"""What `verify` asks of an engine: the built-in requests, and the user's."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from PIL.Image import Image

from vllm_toy.errors import InputError
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification import built_in, traits, user_prompts
from vllm_toy.verification.drafting import Drafter, with_trait
from vllm_toy.verification.exchange import Request, Wave
from vllm_toy.verification.limits import Limits
from vllm_toy.verification.user_prompts import Prompt

if TYPE_CHECKING:
    from vllm_toy.reference.checkpoint import Checkpoint

PREEMPTION = Skipped(
    Reason.PATH_NOT_TAKEN, "preemption and cancelled requests", "the workload causes neither"
)


@dataclass(frozen=True)
class Workload:
    waves: tuple[Wave, ...]
    left_out: tuple[Skipped, ...]  # The paths that no request takes.
    vocab_size: int


def build_workload(
    checkpoint: "Checkpoint",
    limits: Limits,
    prompts: Prompt | Iterable[Prompt] | None = None,
    images: Sequence[Image] = (),
    also_built_in: bool = False,
) -> Workload:
    """`prompts` replace the built-in requests, unless `also_built_in`. `images` only add."""
    drafter = Drafter(checkpoint, limits)
    listed = [] if prompts is None else user_prompts.as_list(prompts)
    steps = list(_users_steps(drafter, listed, images))
    if prompts is None or also_built_in:
        steps = [*built_in.steps(drafter), *steps]
    elif not steps:
        raise InputError("there are no prompts. Pass None for the built-in ones")
    else:
        steps += _left_to_the_user(drafter)

    waves: list[Wave] = []
    for wave in steps:
        if isinstance(wave, Skipped):
            continue
        if len(wave) > 1 and limits.max_num_seqs > 1:
            wave = [with_trait(request, traits.BATCHING) for request in wave]
            size = min(sum(not request.joins_late for request in wave), limits.max_num_seqs)
            wave = [replace(request, batch_size=size) for request in wave]
        if waves:
            wave = [with_trait(request, traits.REUSED_SLOT) for request in wave]
        waves.append(tuple(wave))
    taken = {trait for wave in waves for request in wave for trait in request.traits}
    gaps = [step for step in steps if isinstance(step, Skipped) and step.what not in taken]
    return Workload(tuple(waves), (*gaps, *_unscored_prompts(waves, limits)), drafter.vocab_size)


def _left_to_the_user(drafter: Drafter) -> Iterator[Skipped]:
    """The paths that the built-in requests would have taken."""
    paths = [traits.BATCHING, *drafter.thresholds]
    if drafter.limits.has_prefix_cache:
        paths.append(traits.CACHED_PREFIX)
    return (
        Skipped(Reason.PATH_NOT_TAKEN, path, "none of the given prompts took that path")
        for path in paths
    )


def _unscored_prompts(waves: Sequence[Wave], limits: Limits) -> Iterator[Skipped]:
    if limits.why_no_prompt_logprobs is not None:
        yield Skipped(Reason.NO_LOGPROBS, "the logprobs of prompts", limits.why_no_prompt_logprobs)
        return
    why = "for so many tokens they could exhaust the engine's memory; those of its answer count"
    for request in itertools.chain(*waves):
        if not request.scores_prompt and traits.CACHED_PREFIX not in request.traits:
            yield Skipped(
                Reason.NO_LOGPROBS, f"the logprobs within the prompt of {request.name!r}", why
            )


def _users_steps(
    drafter: Drafter, prompts: Sequence[Prompt], images: Sequence[Image]
) -> Iterator[built_in.Step]:
    """Texts go as one batch. A request with images goes alone."""
    texts: list[Request] = []
    for number, prompt in enumerate(prompts, 1):
        request = user_prompts.from_prompt(drafter, f"prompt {number}", prompt)
        if isinstance(request, Skipped):
            yield request
        elif request.images:
            yield [request]
        else:
            texts.append(request)
    if texts:
        yield texts
    for number, image in enumerate(images, 1):
        yield [user_prompts.from_image(drafter, f"image {number}", image)]
