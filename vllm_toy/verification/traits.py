"""The paths that a request can take through an engine, and which set the failing ones apart."""

import enum
from collections.abc import Iterator, Sequence

from vllm_toy.oracle.finding import Verdict
from vllm_toy.reference.media_files import Media
from vllm_toy.results.report import RequestResult
from vllm_toy.verification.exchange import Answer

_MAX_NAMED = 6


class Trait(enum.StrEnum):
    """A path through the engine. Its value completes "the failing requests share ..."."""

    BATCHING = "batching"
    JOINING = "a prefill beside running requests"
    CACHED_PREFIX = "a cached prefix"
    CHUNKING = "chunked prefill"
    REUSED_SLOT = "a reused slot"
    ONE_TOKEN = "a prompt of one token"
    PAST_THE_WINDOW = "a length past the sliding window"
    PAST_THE_ORIGINAL_CONTEXT = "a length past the original context"
    WIDE_BATCH = "a wide batch"
    PREEMPTION = "preemption and cancelled requests"
    CANCELLED = "being cancelled"
    SPECULATION = "drafts"
    LOOK_ALIKE = "a prefix that resembles a cached one"
    CONNECTOR = "the KV connector"
    EMBEDDINGS = "prompt embeddings"
    SPECIAL_TOKENS = "the special tokens"
    IMAGES = "images"
    VIDEO = "video"
    SOUND = "sound"
    MEDIA_CACHES = "media that may come from a cache"


MODALITY_TRAITS = {"image": Trait.IMAGES, "video": Trait.VIDEO, "audio": Trait.SOUND}


def traits_of_media(media: Sequence[Media]) -> list[Trait]:
    return list(dict.fromkeys(MODALITY_TRAITS[item.modality] for item in media))


def traits_of(answer: Answer) -> tuple[str, ...]:
    """The paths that a request took. Only its answer says whether it hit the prefix cache."""
    traits = [trait for trait in answer.request.traits if trait != Trait.CACHED_PREFIX]
    if answer.num_cached > 0:
        traits.append(Trait.CACHED_PREFIX)
    return tuple(traits)


def shared_by_failures(requests: Sequence[RequestResult]) -> tuple[str, ...]:
    """Say what the requests with a bug share and the others lack, if there are any."""
    failing = [request for request in requests if request.verdict == Verdict.BUG]
    passing = [r for r in requests if r.verdict in (Verdict.ROUNDING, Verdict.PRECISION_LOSS)]
    if not failing:
        return ()
    return (*_by_request(failing, passing), *_by_position(failing))


def _by_request(
    failing: Sequence[RequestResult], passing: Sequence[RequestResult]
) -> Iterator[str]:
    if not passing:
        if len(failing) > 1:
            yield f"All {len(failing)} requests fail, whatever their path."
        return
    count = f"{len(failing)} of {len(failing) + len(passing)} requests"
    opening = f"{count} {'fails' if len(failing) == 1 else 'fail'}"
    shared = [trait for trait in failing[0].traits if all(trait in r.traits for r in failing)]
    marks = [trait for trait in shared if not any(trait in r.traits for r in passing)]
    if not marks and len(shared) > 1 and not any(set(shared) <= set(r.traits) for r in passing):
        needed = list(shared)
        for trait in shared:
            if not any(set(needed) - {trait} <= set(r.traits) for r in passing):
                needed.remove(trait)
        marks = [" together with ".join(needed)]
    marks += _lengths(failing, passing)
    if marks:
        yield f"{opening}. What sets {_them(failing)} apart: {'; '.join(marks)}."
        return
    names = "; ".join(request.name for request in failing[:_MAX_NAMED])
    names += "; ..." if len(failing) > _MAX_NAMED else ""
    yield f"{opening} ({names}), and no path or length sets {_them(failing)} apart."
    # A fault that strikes now and then spares some of the requests on its path.
    for trait in shared:
        spared = sum(trait in request.traits for request in passing)
        if len(failing) > 1 and spared <= len(passing) // 2:
            yield f"They all have {trait}, as {spared} of the {len(passing)} that pass do."


def _them(requests: Sequence[RequestResult]) -> str:
    return "it" if len(requests) == 1 else "them"


def _lengths(failing: Sequence[RequestResult], passing: Sequence[RequestResult]) -> Iterator[str]:
    bad = [request.prompt_length for request in failing]
    good = [request.prompt_length for request in passing]
    if min(bad) > max(good):
        yield f"a prompt of {min(bad):,} tokens or more (up to {max(good):,} pass)"
    elif 1 < max(bad) < min(good):
        yield f"a prompt of {max(bad):,} tokens or fewer ({min(good):,} and more pass)"


def _by_position(failing: Sequence[RequestResult]) -> Iterator[str]:
    """Say where requests start to go wrong. A wrong token spoils the later ones anyway."""
    # Without the prompt's logprobs, a fault in prefill would seem to start later than it does.
    scored = [r for r in failing if r.wrong_positions and r.positions[0] == 0]
    if not scored:
        return
    starts = [min(request.wrong_positions) for request in scored]
    if all(start >= r.prompt_length for start, r in zip(starts, scored, strict=True)):
        yield "Only decode goes wrong: the logprobs of the prompts are right."
    elif len(scored) > 1 and min(starts) > 1 and max(starts) - min(starts) <= min(starts) // 4:
        yield f"No request goes wrong before position {min(starts):,}."
