"""Turns answers and gaps into the plain data of an `EngineRun`, and back."""

import base64
import enum
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from vllm_toy.reference.media_files import Media
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.engine_runs import StoredAnswer, StoredGap, StoredMedia
from vllm_toy.verification.exchange import Answer, Depth, Request
from vllm_toy.verification.traits import Trait

Member = TypeVar("Member", bound=enum.Enum)


def codes_of(members: Iterable[enum.Enum]) -> tuple[str, ...]:
    """Name traits or switches. Their values are words for people, which a release may change."""
    return tuple(member.name.lower() for member in members)


def members_of(kind: type[Member], codes: Sequence[str]) -> tuple[Member, ...]:
    """The inverse of `codes_of`. Traits and switches only describe, so unknown ones are dropped."""
    return tuple(kind[code.upper()] for code in codes if code.upper() in kind.__members__)


def stored_answer(answer: Answer) -> StoredAnswer:
    request = answer.request
    return StoredAnswer(
        name=request.name,
        sent=request.prompt,
        max_tokens=request.max_tokens,
        prompt=answer.prompt,
        generated=answer.generated,
        logprobs=answer.logprobs,
        request_id=answer.request_id,
        salt=request.salt,
        num_cached=answer.num_cached,
        media=tuple(StoredMedia(item.url, item.is_decoded) for item in request.media),
        processor_options=dict(request.processor_options),
        media_options=dict(request.media_options),
        traits=codes_of(map(Trait, request.traits)),
        scores_prompt=request.scores_prompt,
        joins_late=request.joins_late,
        batch_size=request.batch_size,
        depth=request.depth.value,
        twin_of=request.twin_of,
        sampling=dict(request.sampling),
        body=None if request.body is None else dict(request.body),
        streams=request.streams,
        expected=request.expected,
        served=request.served,
        pieces=answer.pieces,
        token_texts=answer.token_texts,
        finish_reason=answer.finish_reason,
        ranks=answer.ranks,
        siblings=answer.siblings,
    )


def answer_of(stored: StoredAnswer) -> Answer:
    request = Request(
        name=stored.name,
        prompt=stored.sent,
        max_tokens=stored.max_tokens,
        salt=stored.salt,
        scores_prompt=stored.scores_prompt,
        media=(
            *(Media("image/png", base64.b64decode(png), is_decoded=True) for png in stored.images),
            *(replace(Media.from_url(x.url), is_decoded=x.is_decoded) for x in stored.media),
        ),
        processor_options=stored.processor_options,
        media_options=stored.media_options,
        traits=members_of(Trait, stored.traits),
        joins_late=stored.joins_late,
        batch_size=stored.batch_size,
        depth=Depth(stored.depth),
        twin_of=stored.twin_of,
        sampling=stored.sampling,
        body=stored.body,
        streams=stored.streams,
        expected=stored.expected,
        served=stored.served,
    )
    return Answer(
        request,
        prompt=stored.prompt,
        generated=stored.generated,
        logprobs=stored.logprobs,
        num_cached=stored.num_cached,
        request_id=stored.request_id,
        pieces=stored.pieces,
        token_texts=stored.token_texts,
        finish_reason=stored.finish_reason,
        ranks=stored.ranks,
        siblings=stored.siblings,
    )


def stored_gap(gap: Skipped) -> StoredGap:
    return StoredGap(gap.reason.value, str(gap.what), gap.why, gap.bars_a_pass, gap.count)


def gap_of(stored: StoredGap) -> Skipped:
    reason = Reason.JUDGING_FAILED if stored.bars_a_pass else Reason.UNSUPPORTED
    if stored.reason in list(Reason):
        reason = Reason(stored.reason)
    return Skipped(reason, stored.what, stored.why, stored.count)
