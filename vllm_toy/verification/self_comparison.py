"""Judges an engine that has no reference, by comparing each answer with its twins.

A gross disagreement is a bug. Agreement stays `unchecked`, since both runs may be wrong alike.
"""

import enum
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from vllm_toy.oracle import consistency
from vllm_toy.oracle.consistency import GrossRule, Row
from vllm_toy.oracle.finding import Finding, Verdict, worst_of
from vllm_toy.results.report import Report, RequestResult
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.text import counted, listed
from vllm_toy.verification.exchange import Answer
from vllm_toy.verification.traits import Trait, shared_by_failures, traits_of
from vllm_toy.verification.workload.twins import (
    CHANGED_CONTROL,
    CONTROL,
    first_compared_in_control,
)

ITSELF = "the engine against itself"
_TOO_NOISY = Skipped(
    Reason.TOO_NOISY,
    ITSELF,
    "one changed token moves later logprobs so far that rounding could too",
)


class Pairing(enum.StrEnum):
    """What sets a run apart from its twin. A fault in an earlier one shows in later ones too."""

    REPEATED = "prefill with prefill"
    DECODE = "decode with prefill"
    CROWDED = "crowded with alone"
    CHUNKED = "chunked with plain"
    PREEMPTED = "preempted with plain"
    CACHED = "cached with fresh"


# A request counts under the first of these that it has.
_BY_TRAIT = {
    Trait.CACHED_PREFIX: Pairing.CACHED,
    Trait.LOOK_ALIKE: Pairing.CACHED,
    Trait.CONNECTOR: Pairing.CACHED,
    Trait.PREEMPTION: Pairing.PREEMPTED,
    Trait.CHUNKING: Pairing.CHUNKED,
    Trait.BATCHING: Pairing.CROWDED,
}
_DISAGREES = {
    Pairing.REPEATED: "Two prefills that start with the same tokens disagree",
    Pairing.DECODE: "Decode disagrees with prefill",
    Pairing.CHUNKED: "A chunked request disagrees with the same tokens in other chunks",
    Pairing.PREEMPTED: "A preempted request disagrees with the same tokens left to run",
    Pairing.CROWDED: "A request in a batch disagrees with the same tokens alone",
    Pairing.CACHED: "A request with a cached prefix disagrees with the same tokens computed afresh",
}


@dataclass(frozen=True)
class _Pair:
    """Some positions of one answer, beside the same positions of its twins."""

    answer: Answer
    distances: Mapping[int, float]
    gross: Sequence[int] = ()


def with_self_comparison(
    report: Report, answers: Sequence[Answer], config: object, kv_cache: str | None
) -> Report:
    """Add to the report on a model without a reference how its runs compare with one another.

    `config` is the model's configuration, and `kv_cache` the cache's format, if it is quantised.
    """
    twins = _rows_of_twins(answers)
    rule = GrossRule(_sensitivity(twins), _has_experts(config), kv_cache)
    pairs = _judged_pairs(answers, twins, rule) if rule.can_tell else {}
    broken = {x.request.name: found for x in answers if (found := _not_finite(x))}
    requests = tuple(_request_results(answers, pairs, broken, rule))

    failures = [("non_finite", _not_finite_sentence(broken))] if broken else []
    failures += [("inconsistent", x) for x in _disagreements(pairs, rule)]
    outputs = Finding(
        Verdict.BUG if failures else Verdict.UNCHECKED,
        causes=tuple(dict.fromkeys(cause for cause, _ in failures)),
        evidence=(*(x for _, x in failures), *report.outputs.evidence, *_agreements(pairs, rule)),
    )
    # To tell what sets the failing requests apart, those that agree count as passing. Positions
    # are left out, since those that agree are not known to be right.
    as_if_right = [
        replace(x, verdict=worst_of([x.verdict, Verdict.ROUNDING]), wrong_positions=())
        for x in requests
    ]
    notes = (*report.notes, *shared_by_failures(as_if_right))
    report = replace(report, outputs=outputs, requests=requests, notes=notes)
    if CHANGED_CONTROL not in twins:  # The caller knows why.
        return report
    return report.with_skipped(_not_compared(answers, pairs) if rule.can_tell else [_TOO_NOISY])


def _rows_of_twins(answers: Sequence[Answer]) -> dict[str, dict[int, Row]]:
    """Join the logprobs of each request's twins, by that request's name."""
    twins: dict[str, dict[int, Row]] = defaultdict(dict)
    for answer in answers:
        if answer.request.twin_of is not None:
            twins[answer.request.twin_of] |= answer.logprobs
    return dict(twins)


def _sensitivity(twins: Mapping[str, Mapping[int, Row]]) -> float:
    control = twins.get(CONTROL, {})
    first = first_compared_in_control(max(control, default=0) + 1)
    found = consistency.distances(control, twins.get(CHANGED_CONTROL, {}))
    return consistency.sensitivity([x for position, x in found.items() if position >= first])


def _has_experts(config: object) -> bool:
    """Guess from the settings' names, which differ by family."""
    return any(
        ("expert" in name or "moe" in name) and isinstance(value, int) and value > 1
        for name, value in vars(config).items()
    )


def _judged_pairs(
    answers: Sequence[Answer], twins: Mapping[str, Mapping[int, Row]], rule: GrossRule
) -> dict[Pairing, list[_Pair]]:
    found: dict[Pairing, list[_Pair]] = {pairing: [] for pairing in Pairing}
    for answer in (x for x in answers if x.request.twin_of is None):
        distances = consistency.distances(answer.logprobs, twins.get(answer.request.name, {}))
        for pairing, part in _by_pairing(answer, rule.counted(distances)).items():
            if part:
                found[pairing].append(_Pair(answer, part))
    return {
        pairing: [
            replace(pair, gross=gross)
            for pair, gross in zip(pairs, rule.gross([x.distances for x in pairs]), strict=True)
        ]
        for pairing, pairs in found.items()
        if pairs
    }


def _by_pairing(answer: Answer, found: Mapping[int, float]) -> dict[Pairing, Mapping[int, float]]:
    traits = {*answer.request.traits, *traits_of(answer)}  # A server may not tell of a cache hit.
    for trait, pairing in _BY_TRAIT.items():
        if trait in traits:
            return {pairing: found}
    length = len(answer.prompt)
    return {
        Pairing.REPEATED: {position: x for position, x in found.items() if position < length},
        Pairing.DECODE: {position: x for position, x in found.items() if position >= length},
    }


def _not_finite(answer: Answer) -> list[int]:
    return [x for x, row in sorted(answer.logprobs.items()) if not consistency.is_finite(row)]


def _not_finite_sentence(broken: Mapping[str, Sequence[int]]) -> str:
    name, positions = next(iter(broken.items()))
    return (
        f"The logprobs of {counted(len(broken), 'request')} are not finite, first those of "
        f"{name!r} at position {positions[0]:,}."
    )


def _disagreements(pairs: Mapping[Pairing, Sequence[_Pair]], rule: GrossRule) -> Iterator[str]:
    is_first = True
    for pairing, each in pairs.items():
        wrong = [pair for pair in each if pair.gross]
        if not wrong:
            continue
        share = f"{len(wrong):,} of {counted(len(each), 'request')}"
        if not is_first:
            yield f"Comparing {pairing} fails too, in {share}, perhaps from the same fault."
            continue
        is_first = False
        worst = max(wrong, key=lambda pair: len(pair.gross))
        size = statistics.median(worst.distances[position] for position in worst.gross)
        yield (
            f"{_DISAGREES[pairing]}, in {share}. {worst.answer.request.name!r} and its tokens "
            f"as one prompt differ at {len(worst.gross):,} of {len(worst.distances):,} positions, "
            f"from position {worst.gross[0]:,}, by a distance of {size:.2f} "
            f"(1 means unrelated, and the limit is {rule.limit:.2f})."
        )


def _agreements(pairs: Mapping[Pairing, Sequence[_Pair]], rule: GrossRule) -> Iterator[str]:
    agreeing = {name: each for name, each in pairs.items() if not any(x.gross for x in each)}
    if not agreeing:
        return
    sizes = {
        name: [x for y in each for x in y.distances.values()] for name, each in agreeing.items()
    }
    named = ", ".join(f"{name} ({counted(len(x), 'position')})" for name, x in sizes.items())
    typical = max(map(statistics.median, sizes.values()))
    yield f"The engine was compared with itself, and these do not disagree grossly: {named}."
    yield (
        f"Their typical distance is at most {typical:.2f}, and the limit is {rule.limit:.2f}. "
        "That is no pass, since a fault that both runs share does not show."
    )


def _request_results(
    answers: Sequence[Answer],
    pairs: Mapping[Pairing, Sequence[_Pair]],
    broken: Mapping[str, Sequence[int]],
    rule: GrossRule,
) -> Iterator[RequestResult]:
    """Give a result for each request that was compared or is not finite."""
    every_pair = [pair for each in pairs.values() for pair in each]
    for answer in answers:
        own = [pair for pair in every_pair if pair.answer is answer]
        not_finite = broken.get(answer.request.name, ())
        ratios = {x: found / rule.limit for pair in own for x, found in pair.distances.items()}
        ratios = dict(sorted((ratios | dict.fromkeys(not_finite, float("inf"))).items()))
        wrong = sorted({*not_finite, *(x for pair in own for x in pair.gross)})
        if ratios:
            yield RequestResult(
                name=answer.request.name,
                verdict=Verdict.BUG if wrong else Verdict.UNCHECKED,
                prompt_length=len(answer.prompt),
                traits=traits_of(answer),
                positions=tuple(ratios),
                ratios=tuple(ratios.values()),
                wrong_positions=tuple(wrong),
            )


def _not_compared(
    answers: Sequence[Answer], pairs: Mapping[Pairing, Sequence[_Pair]]
) -> Iterator[Skipped]:
    if any(answer.request.media for answer in answers):
        why = "their token ids alone do not repeat them"
        yield Skipped(Reason.UNSUPPORTED, f"{ITSELF} on requests with media", why)
    usual = (Pairing.DECODE, Pairing.CROWDED, Pairing.CACHED)
    if missing := [str(pairing) for pairing in usual if pairing not in pairs]:
        yield Skipped(Reason.PATH_NOT_TAKEN, listed(missing), "no request gave such a pair of runs")
