"""Judges `preprocessing`: the tensors and placeholders that an engine made of a request's media.

They are compared with what transformers' processor makes of the same files. The worker's copy is
judged, so the engine's caches are under test too. A server shows only its placeholders.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from vllm_toy.oracle.finding import Diagnosis, Explanation, Finding, Verdict
from vllm_toy.oracle.media import Difference, aligned, by_channel, corner_of, fit_channels
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.source import NoReference
from vllm_toy.results.report import CONFIGURED, PREPROCESSING, TOKENIZER, Judgement, PartResult
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.text import counted, listed
from vllm_toy.trace.media import RecordedMedia
from vllm_toy.trace.recording import read_media
from vllm_toy.verification.exchange import Answer, Depth, Exchange
from vllm_toy.verification.media_items import Item, explain_values, find_mistake
from vllm_toy.verification.recorded import common_length

_MAX_SEARCHES = 6  # For a cause. Each takes dozens of calls of the processor.
_MAX_EARLIER = 16  # The items that a wrong one is compared with.
_SHOWN_TOKENS = 8
_SERVERS_OPTIONS = (
    "A server does not tell its --mm-processor-kwargs and --media-io-kwargs. If it has any, repeat "
    "them here before you blame it."
)


class Preprocessed(NamedTuple):
    judgement: Judgement
    answers: Sequence[Answer]  # For the judge of the model, which is not to blame for its inputs.


class _Fault(NamedTuple):
    answer: Answer
    explanation: Explanation
    part: str = PREPROCESSING


def judge_preprocessing(exchange: Exchange) -> Preprocessed:
    """Judge every request with media. Those that fail are kept from the judge of the model."""
    if not any(answer.request.media for answer in exchange.answers):
        return Preprocessed(Judgement(), exchange.answers)
    judge = _Judge(exchange)
    answers = [judge.add(answer) if answer.request.media else answer for answer in exchange.answers]
    return Preprocessed(judge.judgement(), answers)


@dataclass
class _Judge:
    exchange: Exchange
    items: dict[Answer, list[Item]] = field(default_factory=dict)  # In the order sent.
    faults: list[_Fault] = field(default_factory=list)
    # Of each tensor of pixels or features: its error over the limit, absolute, and relative.
    differences: list[tuple[float, float, float]] = field(default_factory=list)
    # The requests' names, by the reason, what was left out of them, and why.
    gaps: dict[tuple[Reason, str, str], list[str]] = field(
        default_factory=lambda: defaultdict(list)
    )

    @functools.cached_property
    def _recorded(self) -> dict[str, dict[int, RecordedMedia]]:
        """By the id that the engine's caller sees, and by offset. Preemption can repeat an item."""
        found: dict[str, dict[int, RecordedMedia]] = defaultdict(dict)
        recorded = self.exchange.recorded
        for item in () if recorded is None else read_media(recorded.folder):
            for name in (item.request, item.request.rpartition("-")[0]):
                found[name].setdefault(item.offset, item)
        return found

    def add(self, answer: Answer) -> Answer:
        """Judge one answer, and return it as the judge of the model should see it."""
        checkpoint = self.exchange.checkpoint
        items = self._items_of(answer)
        try:
            faults = [_Fault(answer, x) for x in self._wrong_hits(answer, items)]
            faults += (_Fault(answer, x) for y in items for x in self._wrong_tensors(y, items))
            faults += _wrong_placeholders(answer, items, checkpoint)
        except NoReference as error:
            self._leave_out(Reason.JUDGING_FAILED, "the preprocessing of", str(error), answer)
            return answer
        self.items[answer] = [replace(item) for item in items]  # Copies hold no comparison.
        self.faults += faults
        if not faults:
            return _with_the_engines_rounding(answer, items)
        if answer.request.depth != Depth.NONE:
            why = "the engine had already made wrong inputs of the media"
            self._leave_out(Reason.UNSUPPORTED, "the model on", why, answer)
        return replace(answer, request=replace(answer.request, depth=Depth.NONE))

    def _items_of(self, answer: Answer) -> list[Item]:
        """Pair the files with the worker's items. A template may regroup them by modality."""
        recorded = [x for _, x in sorted(self._recorded[answer.request_id].items())]
        sent = answer.request.media
        if sorted(x.modality for x in recorded) != sorted(x.modality for x in sent):
            recorded = []
        items = []
        for number, media in enumerate(sent):
            index = sum(x.modality == media.modality for x in sent[:number])
            alike = [x for x in recorded if x.modality == media.modality]
            found = alike[index] if alike else None
            items.append(Item(self.exchange.checkpoint, answer, media, index, found))
        return items

    def _wrong_tensors(self, item: Item, beside: Sequence[Item]) -> Iterator[Explanation]:
        answer = item.answer
        if item.recorded is None:
            why = "the recording lacks them"
            if self.exchange.recorded is None:
                why = "a server shows only the placeholders and the logprobs"
            return self._leave_out(Reason.PARTS_HIDDEN, "the tensors of", why, answer)
        comparison = item.comparison
        signals = [x for x in comparison.differences if x.is_signal]
        self.differences += [(x.ratio, x.max_abs_error, x.relative_error) for x in signals]
        if comparison.wrong or comparison.misshapen:
            explanation = None
            if len(self.faults) < _MAX_SEARCHES or not comparison.wrong:
                explanation = find_mistake(item, [*self._earlier_items()[-_MAX_EARLIER:], *beside])
            explanation = explanation or explain_values(item)
            if explanation is not None:
                yield explanation
                return
        is_in_the_prefix = item.recorded.offset + item.recorded.length <= answer.num_cached
        if not comparison.matches and not is_in_the_prefix:
            why = "vLLM names or shapes them otherwise than transformers"
            self._leave_out(Reason.UNSUPPORTED, "the tensors of", why, answer)

    def _earlier_items(self) -> list[Item]:
        return list(itertools.chain(*self.items.values()))

    def _wrong_hits(self, answer: Answer, items: Sequence[Item]) -> Iterator[Explanation]:
        """Find what the encoder cache or the prefix cache took for another item."""
        for item, other in itertools.product(items, [*self._earlier_items(), *items]):
            if item.key is not None and item.key == other.key and not item.is_like(other):
                yield Explanation(
                    "stale_cache",
                    f"Cause: {item} has the same key in the engine's caches as {other}, which "
                    "gives other tensors.",
                )
        first = _first_placeholder(answer.prompt, self.exchange.checkpoint)
        if first is None or first >= answer.num_cached:
            return
        cached = [
            item
            for number, item in enumerate(items)
            if (item.recorded.offset < answer.num_cached if item.recorded else number == 0)
        ]
        sources = [
            others
            for source, others in self.items.items()
            if source.request.salt == answer.request.salt
        ]
        if sources and not any(all(map(Item.is_like, cached, others)) for others in sources):
            yield Explanation(
                "stale_cache",
                f"Cause: {answer.num_cached:,} tokens of {answer.request.name!r} came from the "
                "prefix cache, though no earlier request had its media, whose placeholders start "
                f"at token {first:,}.",
            )

    def _leave_out(self, reason: Reason, what: str, why: str, answer: Answer) -> None:
        self.gaps[reason, what, why].append(repr(answer.request.name))

    def judgement(self) -> Judgement:
        skipped = [
            Skipped(reason, f"{what} {listed(list(dict.fromkeys(names)))}", why)
            for (reason, what, why), names in self.gaps.items()
        ]
        if not self.items:
            return Judgement(skipped=skipped)
        is_server = self.exchange.recorded is None
        parts = []
        for name in (TOKENIZER, PREPROCESSING):
            faults = [fault for fault in self.faults if fault.part == name]
            requests = tuple(dict.fromkeys(fault.answer.request.name for fault in faults))
            if faults or name == PREPROCESSING:
                finding = self._finding(faults, requests)
                engines = () if is_server else (CONFIGURED,)
                parts.append(PartResult(name, name, finding, requests=requests, engines=engines))
        return Judgement(parts, skipped, [_SERVERS_OPTIONS] if is_server and self.faults else [])

    def _finding(self, faults: Sequence[_Fault], requests: Sequence[str]) -> Finding:
        ratio, max_abs_error, relative_error = map(
            max, zip((0.0, 0.0, 0.0), *self.differences, strict=True)
        )
        finding = Finding(
            Verdict.ROUNDING,
            max_abs_error=max_abs_error,
            relative_error=relative_error,
            budget_ratio=ratio,
        )
        total = counted(len(self.items), "request")
        if not faults:
            what = "tensors and placeholders" if self.differences else "placeholders"
            return replace(finding, evidence=(f"The {what} of {total} match transformers'.",))
        diagnosis = Diagnosis(Verdict.BUG, [x.explanation for x in faults])
        names = listed(list(map(repr, requests)))
        count = f"Unlike transformers' in {len(requests):,} of {total} with media: {names}."
        evidence = (*diagnosis.evidence, count)
        return replace(finding, verdict=Verdict.BUG, causes=diagnosis.causes, evidence=evidence)


def _first_placeholder(tokens: Sequence[int], checkpoint: Checkpoint) -> int | None:
    placeholders = checkpoint.placeholder_ids.values()
    return next((place for place, token in enumerate(tokens) if token in placeholders), None)


def _placeholder_span(tokens: Sequence[int], checkpoint: Checkpoint) -> tuple[int, ...]:
    """The tokens from the first placeholder to the last. The others are the tokenizer's."""
    start = _first_placeholder(tokens, checkpoint)
    tail = _first_placeholder(tokens[::-1], checkpoint)
    return () if tail is None else tuple(tokens[start : len(tokens) - tail])


def _wrong_placeholders(
    answer: Answer, items: Sequence[Item], checkpoint: Checkpoint
) -> Iterator[_Fault]:
    request = answer.request
    made = answer.prompt
    accepted = request.expected or [tuple(_inputs_of(answer, checkpoint)["input_ids"][0].tolist())]
    for modality, token in checkpoint.placeholder_ids.items():
        if made.count(token) != accepted[0].count(token):
            evidence = (
                f"The engine gives {request.name!r} {made.count(token):,} {modality} placeholders, "
                f"and transformers gives it {accepted[0].count(token):,}."
            )
            yield _Fault(answer, Explanation("placeholders", evidence))
            return
    recorded = [item.recorded for item in items if item.recorded is not None]
    span = _placeholder_span(made, checkpoint)
    wanted = [_placeholder_span(tokens, checkpoint) for tokens in accepted]
    if span not in wanted:
        common, closest = max((common_length(span, x), x) for x in wanted)
        place = (_first_placeholder(made, checkpoint) or 0) + common
        ours, theirs = (
            checkpoint.tokenizer.decode(list(x[common : common + _SHOWN_TOKENS]))
            for x in (span, closest)
        )
        evidence = (
            f"Among the placeholders of {request.name!r}, at token {place:,}, the engine has "
            f"{ours!r}, and transformers has {theirs!r}."
        )
        if recorded and not any(x.offset <= place < x.offset + x.length for x in recorded):
            yield _Fault(answer, Explanation("chat_template", evidence), TOKENIZER)
        else:
            yield _Fault(answer, Explanation("placeholders", evidence))
    filled = {place for x in recorded for run in x.embedded for place in range(*run)}
    placeholders = checkpoint.placeholder_ids.values()
    empty = [i for i, token in enumerate(made) if token in placeholders and i not in filled]
    if recorded and empty:
        evidence = (
            f"The scheduler leaves {counted(len(empty), 'placeholder')} of {request.name!r} "
            f"without a tower's output, the first at token {empty[0]:,}."
        )
        yield _Fault(answer, Explanation("placeholders", evidence))


def _inputs_of(answer: Answer, checkpoint: Checkpoint) -> dict[str, Tensor]:
    reader, request = checkpoint.media_reader, answer.request
    if reader is None:
        raise NoReference("it has no tower in transformers")
    return reader.inputs(
        request.prompt, request.media, request.processor_options, request.media_options
    )


def _with_the_engines_rounding(answer: Answer, items: Sequence[Item]) -> Answer:
    """Give the reference the engine's pixels where a library resized them a little otherwise.

    That is within this part's tolerance, but beyond the rounding of the tower's first layer.
    """
    inexact = {
        (item, x.name): x
        for item in items
        if item.recorded is not None
        for x in item.comparison.differences
        if not x.is_exact
    }
    if not inexact or answer.request.depth == Depth.NONE:
        return answer
    inputs = _inputs_of(answer, items[0].checkpoint)
    changed = {name: inputs[name].clone() for _, name in inexact}
    for name, joined in changed.items():
        start = 0
        for item in items:
            alone = item.processed().get(name)
            if alone is None:
                continue
            # Items follow each other along the first axis, or as tiles along the second.
            if joined.ndim > 4 and len(joined) == 1:
                joined = joined[0]
            alone = alone.reshape(alone.shape[-joined.ndim :])
            own = joined[start : start + len(alone)]
            start += len(alone)
            if (item, name) in inexact and aligned(own, alone) is not None:
                _add_difference(own, inexact[item, name], item.is_raw)
    return replace(answer, media_inputs=changed)


def _add_difference(own: Tensor, difference: Difference, is_raw: bool) -> None:
    """Change one item's share of the reference's input in place, as the engine's differs."""
    shape = difference.found.shape[-own.ndim :]
    own = own[corner_of((1,) * (own.ndim - len(shape)) + shape)]
    error = (difference.found - difference.expected).reshape(own.shape)
    if is_raw:
        raw, normalised = by_channel(difference.expected.reshape(own.shape)), by_channel(own)
        if raw is None or normalised is None:
            return
        gain, _ = fit_channels(raw, normalised)
        error = (error.reshape(raw.shape) * gain).reshape(own.shape)
    own += error
