"""Judges the part `sampler`: from the logits to the tokens and logprobs of an answer.

An engine's workers record evidence on each token. A server shows only its top logprobs, from which
weaker evidence follows. What needs the whole answer, such as where it stops, is judged for both.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import regex

from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.sampler.evidence import evidence_of_logprobs
from vllm_toy.oracle.sampler.records import (
    CUT_OFFS,
    PENALTIES,
    SETTINGS,
    Evidence,
    Phase,
    SamplerSettings,
)
from vllm_toy.oracle.sampler.tally import FALSE_ALARMS, SURE_POWER, Tally
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.results.report import SAMPLER, Judgement, PartResult, joined_parts
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.text import counted
from vllm_toy.trace.recording import read_draws
from vllm_toy.verification.draws import draws_of
from vllm_toy.verification.exchange import MIN_LOGPROBS, Answer, Exchange
from vllm_toy.verification.traits import Trait
from vllm_toy.verification.workload.sampling import CHOICES, PATTERN

_ENGINES_IN_A_RUN = 10  # With the eager one and those of --narrow. They share the bound.
_COPY_BY_CHANCE = -30.0  # The logprob of an answer that no independent draw repeats.
_NEVER_ALIKE_BY_CHANCE = 1e-10
_PASSED_ON = ("temperature", *CUT_OFFS, *PENALTIES, "logit_bias", "allowed_token_ids", "seed")
_Draws = Sequence[tuple[Answer, Evidence]]


class _Violation(NamedTuple):
    place: int  # The token's index in the answer.
    cause: str
    clause: str


def judge_sampler(exchange: Exchange) -> Judgement:
    answers = [answer for answer in exchange.answers if answer.generated]
    if not answers:
        return Judgement()
    skipped: list[Skipped] = []
    has_logits = exchange.recorded is not None and bool(read_draws(exchange.recorded.folder))
    if exchange.recorded is not None and has_logits:
        recorded = draws_of(exchange.recorded, answers)
        streams: Sequence[_Draws] = recorded.by_replica
        skipped += recorded.skipped
    else:
        streams = [list(_from_logprobs(answers, exchange.checkpoint))]
    if not streams:  # Then a token may also have been forced, by a processor that is not known.
        return Judgement(skipped=skipped)

    # Replicas may draw the same random numbers, so each is tested by itself.
    tallies = [Tally(FALSE_ALARMS / _ENGINES_IN_A_RUN / len(streams)) for _ in streams]
    for tally, draws in zip(tallies, streams, strict=True):
        for answer, evidence in draws:
            name = answer.request.name
            tally.add(replace(evidence, request=name))
            for violation in _against_the_answer(answer, evidence):
                tally.add_violation(name, *violation)
    has_drafts = not has_logits or any(x.exercised[Phase.DRAFTED] for x in tallies)
    for answer in answers:
        for violation in (*_stops(answer, exchange.checkpoint), *_copies(answer)):
            tallies[0].add_violation(answer.request.name, *violation)
        for violation in _against_the_grammar(answer, exchange.checkpoint):
            tallies[0].add_violation(answer.request.name, *violation)
    for answer, violation in (*_ignored_seeds(answers, has_drafts), *never_alike(answers)):
        tallies[0].add_violation(answer.request.name, *violation)

    parts = joined_parts(
        *(
            [PartResult(SAMPLER, SAMPLER, x.finding(), requests=tuple(x.failing_requests))]
            for x in tallies
        )
    )
    if parts[0].verdict != Verdict.BUG:
        skipped += _gaps(tallies, answers, has_logits)
    return Judgement(parts, skipped)


def _settings_of(answer: Answer) -> SamplerSettings:
    """What the request asked for. Its stop tokens and bad words are left out."""
    sampling = answer.request.sampling
    asked: dict[str, Any] = {"temperature": 0.0}
    asked |= {name: sampling[name] for name in _PASSED_ON if sampling.get(name) is not None}
    asked["logit_bias"] = {int(token): x for token, x in asked.get("logit_bias", {}).items()}
    if asked.get("seed") == -1:  # vLLM's other way to say that there is none.
        del asked["seed"]
    if 0 < asked["temperature"] < 0.01:  # vLLM's least.
        asked["temperature"] = 0.01
    return SamplerSettings(**asked)


def _row(answer: Answer, index: int) -> dict[int, float]:
    """The logprobs that were shown for a generated token, if any."""
    return answer.logprobs.get(len(answer.prompt) - 1 + index, {})


def _from_logprobs(
    answers: Sequence[Answer], checkpoint: Checkpoint
) -> Iterator[tuple[Answer, Evidence]]:
    """Make evidence of the answers' logprobs alone, one answer after the other."""
    vocab_size = checkpoint.config.get_text_config().vocab_size
    are_raw = _shows_raw_logprobs(answers)
    # A row also holds the chosen token, which in the shortest rows is one of the top tokens.
    num_listed = min((len(row) for x in answers for row in x.logprobs.values()), default=0)
    earlier: dict[tuple[tuple[int, ...], int], list[int]] = defaultdict(list)
    for answer in answers:
        settings = _settings_of(answer)
        sampling = answer.request.sampling
        why = None
        if any(sampling.get(x) for x in ("bad_words", "min_tokens", "structured_outputs")):
            why = "logprobs do not show what bad words, min_tokens and grammars mask"
        elif not are_raw and set(settings.in_use) - {"seed"}:
            why = "their logprobs are not known to be raw ones"
        for index, token in enumerate(answer.generated):
            row = _row(answer, index)
            evidence = Evidence(answer.request.name, index, skipped=why or "they lack logprobs")
            # Requests with one prompt run side by side, and so may share their noise.
            peers = earlier[answer.prompt, index]
            if row and why is None:
                evidence = evidence_of_logprobs(
                    {token: -math.inf} | row,
                    num_listed,
                    vocab_size,
                    settings,
                    token,
                    request=answer.request.name,
                    output=answer.generated[:index],
                    peers=peers,
                )
            if settings.seed is None and not settings.is_greedy:
                peers.append(token)
            yield answer, evidence


def _shows_raw_logprobs(answers: Iterable[Answer]) -> bool:
    """A server does not tell its `--logprobs-mode`, but only raw ones outlast a top-k of 2."""
    rows = [(x, list(row.values())) for x in answers for row in x.logprobs.values()]
    if any(max(row) > 0 or sum(map(math.exp, row)) > 1.01 for _, row in rows):
        return False
    cut = [row for x, row in rows if not _settings_of(x).is_greedy and _settings_of(x).top_k == 2]
    return bool(cut) and all(sum(map(math.isfinite, row)) >= MIN_LOGPROBS for row in cut)


def _against_the_answer(answer: Answer, evidence: Evidence) -> Iterator[_Violation]:
    """Compare what a worker saw of a token with what its caller asked for and got."""
    index = evidence.index
    if evidence.skipped is not None:
        return
    if index == 0:
        asked = _settings_of(answer)
        lost = [name for name in asked.in_use if name not in evidence.settings]
        if lost or asked.is_greedy != evidence.is_greedy:
            names = " and ".join(lost) or "temperature"
            yield _Violation(0, "other_settings", f"its {names} did not reach the worker")
    right, row = evidence.shown, _row(answer, index)
    if right is None or not row:
        return

    def is_off(shown: float, expected: float) -> bool:
        return not abs(shown - expected) <= right.tolerance

    chosen = row.get(answer.generated[index], -math.inf)
    top = sorted(row.values(), reverse=True)
    lowest, highest = right.ranks
    if is_off(chosen, right.chosen):
        clause = f"its logprob is given as {chosen:.4g}, and its logits give {right.chosen:.4g}"
        yield _Violation(index, "logprobs", clause)
    elif len(top) < len(right.top) or any(map(is_off, top, right.top)):
        yield _Violation(index, "logprobs", "its top logprobs are not those that its logits give")
    elif index < len(answer.ranks) and not lowest <= answer.ranks[index] <= highest:
        clause = f"its rank is given as {answer.ranks[index]:,}, and its logits give {lowest:,}"
        yield _Violation(index, "logprobs", clause)


def _stops(answer: Answer, checkpoint: Checkpoint) -> Iterator[_Violation]:
    """Check that the answer ends at its first stop token or at its limit, and nowhere else."""
    request, generated = answer.request, answer.generated
    sampling = request.sampling
    if len(generated) > request.max_tokens:
        yield _Violation(request.max_tokens, "stop", f"max_tokens is {request.max_tokens:,}")
    stops = set(sampling.get("stop_token_ids") or ())
    ignores_eos = sampling.get("ignore_eos", True)
    if not ignores_eos:
        stops.add(checkpoint.tokenizer.eos_token_id)
    first = next((index for index, token in enumerate(generated) if token in stops), None)
    has_grammar = bool(sampling.get("structured_outputs"))
    if first is not None and first < len(generated) - 1:
        yield _Violation(first, "stop", "it is a stop token, and the answer goes on")
    elif first is not None and first < sampling.get("min_tokens", 0) and not has_grammar:
        yield _Violation(first, "token_mask", "min_tokens rules it out")
    # Otherwise the checkpoint's further EOS tokens, a stop string or a grammar may end it.
    has_no_other_end = ignores_eos and not sampling.get("stop") and not has_grammar
    if stops and first is None and has_no_other_end and len(generated) < request.max_tokens:
        yield _Violation(len(generated) - 1, "stop", "it is no stop token, and ends the answer")


def _against_the_grammar(answer: Answer, checkpoint: Checkpoint) -> Iterator[_Violation]:
    """Read the built-in grammars without the engine, whose own masks may be stale or shifted."""
    grammar = answer.request.sampling.get("structured_outputs")
    if grammar not in ({"regex": PATTERN}, {"choice": CHOICES}):
        return
    pattern = grammar.get("regex") or "|".join(map(regex.escape, CHOICES))
    has_ended = len(answer.generated) < answer.request.max_tokens
    for index in range(len(answer.generated)):
        is_end = has_ended and index == len(answer.generated) - 1
        text = checkpoint.tokenizer.decode(answer.generated[: index + 1], skip_special_tokens=True)
        # An EOS that the tokenizer does not know as special may end it too.
        texts = [text, checkpoint.tokenizer.decode(answer.generated[:index])] if is_end else [text]
        if not any(regex.fullmatch(pattern, x, partial=not is_end) for x in texts):
            yield _Violation(index, "token_mask", f"the grammar {pattern!r} rules out {text!r}")
            return


def _copies(answer: Answer) -> Iterator[_Violation]:
    """Find a copy among the `n` answers to a request, where chance cannot explain one."""
    settings = _settings_of(answer)
    if answer.generated not in answer.siblings or settings.is_greedy:
        return
    if set(settings.in_use) - {"seed"}:  # Then the logprobs shown may not be those drawn from.
        return
    rows = [_row(answer, index) for index in range(len(answer.generated))]
    # Under --logprobs-mode raw_logits, only the distance from the top says anything.
    bound = sum(
        row[token]
        - max(row.values())
        - math.log(sum(math.exp(x - max(row.values())) for x in row.values()))
        for row, token in zip(rows, answer.generated, strict=True)
        if token in row
    )
    if bound < _COPY_BY_CHANCE:
        clause = "another of its n answers is a copy of this one, which chance cannot explain"
        yield _Violation(0, "shared_noise", clause)


def never_alike(answers: Iterable[Answer]) -> Iterator[tuple[Answer, _Violation]]:
    """Find requests whose `n` answers never begin alike, as if drawn without replacement.

    Whatever the logits, `n` draws from `k` allowed tokens all differ with at most the chance that
    equally likely tokens give. Requests with a seed and without are tested apart.
    """
    groups: dict[bool, dict[object, Answer]] = defaultdict(dict)
    for answer in answers:
        settings = _settings_of(answer)
        if answer.siblings and settings.allowed_token_ids and not settings.is_greedy:
            is_seeded = settings.seed is not None  # Each seed counts once.
            groups[is_seeded].setdefault(settings.seed if is_seeded else answer, answer)
    for group in groups.values():
        chance = 1.0
        for answer in group.values():
            allowed = set(_settings_of(answer).allowed_token_ids)
            firsts = [tokens[0] for tokens in (answer.generated, *answer.siblings) if tokens]
            if len(allowed.intersection(firsts)) < len(firsts):
                break
            chance *= math.perm(len(allowed), len(firsts)) / len(allowed) ** len(firsts)
        else:
            if chance < _NEVER_ALIKE_BY_CHANCE:
                clause = "its n answers never begin alike, as if drawn without replacement"
                yield from ((x, _Violation(0, "shared_noise", clause)) for x in group.values())


def _ignored_seeds(answers: Iterable[Answer], has_drafts: bool) -> list[tuple[Answer, _Violation]]:
    """Find twins, with one prompt and one seed, that drew different tokens from equal logprobs.

    Drafts use up random numbers, so with those only the first token counts. vLLM does not promise
    that a seed survives every change of a batch, so it takes two such pairs.
    """
    seeded = [x for x in answers if "seed" in _settings_of(x).in_use]
    found = []
    for one, other in itertools.combinations(seeded, 2):
        if (one.prompt, one.request.sampling) != (other.prompt, other.request.sampling):
            continue
        pairs = enumerate(zip(one.generated, other.generated, strict=False))
        index = next((index for index, (a, b) in pairs if a != b), None)
        if index is None or (has_drafts and index > 0):
            continue
        first, second = (sorted(_row(x, index).values())[::-1][:MIN_LOGPROBS] for x in (one, other))
        if first and first == second:
            clause = f"{other.request.name!r} drew another, with the same seed and logprobs"
            found.append((one, _Violation(index, "seed_ignored", clause)))
    return found if len(found) > 1 else []


def _gaps(
    tallies: Sequence[Tally], answers: Sequence[Answer], has_logits: bool
) -> Iterator[Skipped]:
    """Say what a pass of the sampler does not cover."""
    for tally in tallies:
        for why, count in tally.skipped.items():
            yield Skipped(Reason.UNSUPPORTED, f"the sampler on {counted(count, 'token')}", why)
    if all(_settings_of(answer).is_greedy for answer in answers):
        yield Skipped(Reason.PATH_NOT_TAKEN, "random sampling", "every request was greedy")
        return
    has_speculation = any(Trait.SPECULATION in answer.request.traits for answer in answers)
    wanted = (*SETTINGS, *([Phase.DRAFTED, Phase.BONUS] if has_speculation and has_logits else []))
    if unused := [x for x in wanted if not any(tally.exercised[x] for tally in tallies)]:
        names = ", ".join(f"{x} tokens" if isinstance(x, Phase) else x for x in unused)
        yield Skipped(Reason.PATH_NOT_TAKEN, f"the sampler on {names}", "no such token was judged")
    best = max(tallies, key=lambda tally: tally.power)
    if best.power < SURE_POWER:
        seen = "" if has_logits else ", seen only through their top logprobs,"
        why = (
            f"{counted(best.tested, 'random token')}{seen} gave {best.power / SURE_POWER:.0%} of "
            "the evidence that it takes to be sure of catching 1.2 for 1"
        )
        yield Skipped(Reason.TOO_NOISY, "small errors of the sampler's temperature", why)
