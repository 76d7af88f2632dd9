"""The engine's logprobs against those of the reference, which runs on the engine's own tokens."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.finding import JUST_ROUNDING, Diagnosis, Explanation, Finding, Verdict
from vllm_toy.oracle.parts import findings
from vllm_toy.oracle.parts.noise import FLOAT16
from vllm_toy.oracle.parts.reference import Reference
from vllm_toy.oracle.parts.rows import MIN_GROUP, Rows, has_gain, shows_gain
from vllm_toy.oracle.parts.run import Run
from vllm_toy.oracle.parts.subject import Subject, Unguided
from vllm_toy.oracle.parts.trial import Meeting, Trial
from vllm_toy.verify.exchange import Answer
from vllm_toy.verify.result import Gap, Part, RequestResult
from vllm_toy.verify.traits import traits_of

# Multiples of the noise. They are wider than a part's, since a deep model's errors have long tails.
_ROW_LIMIT = 8.0
_OVER_ANY_NOISE = 3.0
_REQUEST_LIMIT = 3.0
_PHASE_LIMIT = 2.0
_LARGE_GROUP = 48


class JudgedOutputs(NamedTuple):
    finding: Finding
    requests: tuple[RequestResult, ...]
    gaps: tuple[Gap, ...] = ()  # Such as the rows that were excused.
    experts_used: float | None = None  # The share that some token was routed to.


class FreePass:
    def __init__(self, reference: Reference, subjects: Sequence[Subject]) -> None:
        self._reference = reference
        self._subjects = subjects
        self._rows: dict[int, Rows] = {}

    def runs(self) -> Iterator[Run]:
        for subject in self._subjects:
            note = functools.partial(self._note, subject.number)
            yield from Trial(self._reference, subject, Unguided(), note).runs()

    def _note(self, number: int, meeting: Meeting) -> None:
        self._rows[number] = meeting.rows(number, self._reference.roundings.of_ops)

    def judge(self, answers: Sequence[Answer]) -> JudgedOutputs:
        """`answers` stand at their subjects' numbers."""
        rounding = self._reference.roundings.of_ops
        dtype = self._reference.formats.dtype
        rows = Rows.joined(list(self._rows.values()))
        if not len(rows):
            evidence = ("The reference's own logits are not finite.",)
            return JudgedOutputs(Finding(Verdict.UNCHECKED, evidence=evidence), ())
        off_rows = wrong_rows(rows, rounding)
        not_greedy = _not_greedy(rows, answers)
        wrong = off_rows | not_greedy
        diagnosis = _diagnose(rows, off_rows, not_greedy, rounding)
        names = [answer.request.name for answer in answers]
        where = findings.where(rows, wrong, names) if wrong.any() else [_typical(rows)]
        finding = findings.finding_of(rows, diagnosis, dtype, where)
        finding = replace(finding, budget_ratio=float(rows.ratio().max()) / _ROW_LIMIT)
        numbered = {number: answers[number] for number in sorted(self._rows)}
        return JudgedOutputs(finding, tuple(_by_request(rows, wrong, diagnosis.verdict, numbered)))


def beside_parts(outputs: JudgedOutputs, parts: Sequence[Part]) -> JudgedOutputs:
    """The outputs' verdict, given the verdicts on the parts of the very same run."""
    verdicts = {part.finding.verdict for part in parts}
    if outputs.finding.verdict != Verdict.BUG or Verdict.BUG in verdicts:
        return outputs
    if Verdict.PRECISION_LOSS not in verdicts or outputs.finding.causes:
        return outputs
    milder = Verdict.PRECISION_LOSS
    requests = [replace(x, verdict=milder) if x.wrong_positions else x for x in outputs.requests]
    finding = replace(outputs.finding, verdict=milder, causes=("coarser_dtype",))
    return outputs._replace(finding=finding, requests=tuple(requests))


def wrong_rows(rows: Rows, rounding: float) -> Tensor:
    ratio = rows.ratio()
    # Another expert moves a row, and through attention those after it, by far more than rounding.
    follows_tie = torch.zeros_like(rows.is_tied)
    for request in rows.request.unique():
        own = rows.request == request
        follows_tie[own] = rows.is_tied[own].cumsum(0) > 0
    is_far = (ratio > _ROW_LIMIT) & (rows.error > _OVER_ANY_NOISE * rows.noise.max())
    wrong = (is_far & ~follows_tie) | ~rows.error.isfinite()

    def test(group: Tensor, limit: float) -> None:
        if group.sum() < MIN_GROUP:
            return
        is_off = ratio[group].median() > limit
        if follows_tie[group].any():
            is_off &= rows.error[group].median() > rows.noise.quantile(0.9)
        if is_off:
            wrong[group] = True

    for phase in rows.phases():
        test(phase, _PHASE_LIMIT if phase.sum() >= _LARGE_GROUP else _REQUEST_LIMIT)
        if shows_gain(rows[phase], rounding) and not wrong[phase].any():
            wrong[phase] = True
        for request in rows.requests_in(phase):
            test(request, _REQUEST_LIMIT)
    return wrong


def _not_greedy(rows: Rows, answers: Sequence[Answer]) -> Tensor:
    """Rows after which the engine went on with a token that it does not itself think best."""
    flags = []
    for number, position in zip(rows.request.tolist(), rows.position.tolist(), strict=True):
        answer = answers[number]
        step = position + 1 - len(answer.prompt)
        logprobs = answer.logprobs[position]
        best = max(logprobs.values())
        flags.append(step >= 0 and logprobs.get(answer.generated[step], -torch.inf) < best)
    return torch.tensor(flags)


def _diagnose(rows: Rows, off_rows: Tensor, not_greedy: Tensor, rounding: float) -> Diagnosis:
    if not off_rows.any():
        if not not_greedy.any():
            return JUST_ROUNDING
        evidence = "At temperature 0, the engine chose tokens that its own logprobs rank lower."
        return Diagnosis(Verdict.BUG, [Explanation("sampling", evidence)])
    failed = rows[off_rows]
    if not failed.error.isfinite().all():
        return Diagnosis(Verdict.BUG, [Explanation("non_finite", "Some logprobs are not finite.")])
    gain = failed.gain.median()
    left = (failed.error.square() - (gain * failed.size).square()).clamp(min=0).sqrt()
    if has_gain(failed.gain, rounding) and (left / failed.noise).median() < _PHASE_LIMIT:
        evidence = f"The logits are {1 + gain:.4g} times the right ones."
        return Diagnosis(Verdict.BUG, [Explanation("gain", evidence)])
    # Noise grows in proportion to the rounding.
    in_tf32 = replace(rows, noise=rows.noise * max(1.0, FLOAT16 / rounding))
    is_widespread = off_rows.float().mean() > 0.5
    if rounding < FLOAT16 and is_widespread and not wrong_rows(in_tf32, FLOAT16).any():
        evidence = "The error is beyond float32's, and within that of TF32."
        return Diagnosis(Verdict.PRECISION_LOSS, [Explanation("coarser_dtype", evidence)])
    return Diagnosis(Verdict.BUG)


def _typical(rows: Rows) -> str:
    ratio = rows.ratio().median()
    return f"Over {len(rows):,} tokens, the error is typically {ratio:.2g} times the noise."


def _by_request(
    rows: Rows, wrong: Tensor, verdict: Verdict, answers: Mapping[int, Answer]
) -> Iterator[RequestResult]:
    ratio = rows.ratio()
    for number, answer in answers.items():
        own = rows.request == number
        passed = Verdict.ROUNDING if own.any() else Verdict.UNCHECKED
        yield RequestResult(
            name=answer.request.name,
            verdict=verdict if wrong[own].any() else passed,
            prompt_length=len(answer.prompt),
            traits=traits_of(answer),
            positions=tuple(rows.position[own].tolist()),
            ratios=tuple(ratio[own].tolist()),
            wrong_positions=tuple(rows.position[own & wrong].tolist()),
        )
