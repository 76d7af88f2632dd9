"""What `verify` asks of an engine: the built-in requests, and the user's.

The built-in ones take the paths where ports break. Many run alone, so that a failure can be tied to
the one thing that sets them apart.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from PIL.Image import Image

from vllm_toy.errors import InputError
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.estimate import RequestSize
from vllm_toy.verification.exchange import Depth, Limits, Wave
from vllm_toy.verification.traits import MODALITY_TRAITS, Trait
from vllm_toy.verification.workload.builder import (
    MAX_SCORED_PROMPT,
    Step,
    WorkloadBuilder,
    not_taken,
    with_trait,
)
from vllm_toy.verification.workload.caches import cache_steps, connector_steps, embedding_steps
from vllm_toy.verification.workload.lengths import length_steps, long_context
from vllm_toy.verification.workload.media import media_steps
from vllm_toy.verification.workload.sampling import sampling_steps
from vllm_toy.verification.workload.scheduling import scheduling_steps
from vllm_toy.verification.workload.text import text_steps
from vllm_toy.verification.workload.users import Prompt, as_list, users_steps

if TYPE_CHECKING:
    from vllm_toy.reference.checkpoint import Checkpoint


@dataclass(frozen=True)
class Workload:
    waves: tuple[Wave, ...]
    left_out: tuple[Skipped, ...]  # The paths that no request takes.
    vocab_size: int

    @property
    def sizes(self) -> tuple[RequestSize, ...]:
        requests = itertools.chain(*self.waves)
        return tuple(RequestSize(x.rough_length, x.max_tokens, x.depth) for x in requests)


def build_workload(
    checkpoint: "Checkpoint",
    limits: Limits,
    prompts: Prompt | Iterable[Prompt] | None = None,
    images: Sequence[Image] = (),
    also_built_in: bool = False,
    context: int | None = None,
    quick: bool = False,
) -> Workload:
    """Plan the requests. `prompts` replace the built-in ones, unless `also_built_in`.

    `context` adds a prompt of that many tokens. `quick` keeps only a few short built-in ones.
    """
    builder = WorkloadBuilder(checkpoint, limits, quick)
    listed = [] if prompts is None else as_list(prompts)
    steps = list(users_steps(builder, listed, images))
    if context is not None:  # It goes last, when the engine's pace is known and least is at stake.
        steps.append(long_context(builder, context))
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
    gaps += _beyond_the_longest(waves, limits)
    return Workload(
        tuple(waves), (*dict.fromkeys(gaps), *_unscored_prompts(waves, limits)), builder.vocab_size
    )


def _left_to_the_user(builder: WorkloadBuilder) -> Iterator[Skipped]:
    """List the paths that the built-in requests would have taken."""
    limits = builder.limits
    optional = {
        Trait.CACHED_PREFIX: limits.has_prefix_cache,
        Trait.CONNECTOR: limits.has_connector,
        Trait.EMBEDDINGS: limits.takes_embeddings,
    }
    paths = [Trait.BATCHING, Trait.PREEMPTION, *builder.thresholds]
    paths += [path for path, is_on in optional.items() if is_on]
    sendable = (x for x in builder.checkpoint.modalities if limits.max_media.get(x))
    paths += sorted(MODALITY_TRAITS[modality] for modality in sendable)
    return (not_taken(path, "none of the given prompts took that path") for path in paths)


def _beyond_the_longest(waves: Sequence[Wave], limits: Limits) -> Iterator[Skipped]:
    judged = [x for x in itertools.chain(*waves) if x.depth != Depth.NONE and not x.media]
    longest = max((len(x.prompt) + x.max_tokens for x in judged), default=0)
    if 0 < longest < limits.max_model_len - 1:
        way_out = "--context" if limits.can_interrupt else "--prompts"
        why = f"the engine takes {limits.max_model_len:,}; {way_out} can send them"
        yield not_taken(f"requests of over {longest:,} tokens", why)


def _unscored_prompts(waves: Sequence[Wave], limits: Limits) -> Iterator[Skipped]:
    if limits.why_no_prompt_logprobs is not None:
        yield Skipped(Reason.NO_LOGPROBS, "the logprobs of prompts", limits.why_no_prompt_logprobs)
        return
    why = "for so many tokens they could exhaust the engine's memory; those of its answer count"
    for request in itertools.chain(*waves):
        if request.depth == Depth.PARTS and len(request.prompt) > MAX_SCORED_PROMPT:
            yield Skipped(
                Reason.NO_LOGPROBS, f"the logprobs within the prompt of {request.name!r}", why
            )


def _built_in_steps(builder: WorkloadBuilder) -> Iterator[Step]:
    """Yield the plainest first, so that most is known if a harder one kills the engine."""
    storing, loading = connector_steps(builder)
    yield from cache_steps(builder)
    yield from storing
    yield from length_steps(builder)
    yield from text_steps(builder)
    yield from embedding_steps(builder)
    yield from loading
    yield from scheduling_steps(builder)
    yield from media_steps(builder)
    yield from sampling_steps(builder)
