"""The engine's logprobs against those of the reference, which runs on the engine's own tokens."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.finding import JUST_ROUNDING, Diagnosis, Explanation, Finding, Verdict
from vllm_toy.oracle.modules import findings
from vllm_toy.oracle.modules import precision as coarseness
from vllm_toy.oracle.modules.batch import Subject, Unguided
from vllm_toy.oracle.modules.replay import NOISY_RUNS, Meeting, Trial
from vllm_toy.oracle.modules.row_errors import MIN_GROUP, Rows, has_gain, shows_gain
from vllm_toy.reference import routing
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import FLOAT16, Roundings, allowed_noise
from vllm_toy.reference.run import Run
from vllm_toy.results.report import PartResult, RequestResult
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.exchange import Answer
from vllm_toy.verification.traits import traits_of

# Multiples of the noise. They are wider than a part's, since a deep model's errors have long tails.
_ROW_LIMIT = 8.0
_OVER_ANY_NOISE = 3.0
_REQUEST_LIMIT = 3.0
_PHASE_LIMIT = 2.0
_LARGE_GROUP = 48
_STRAYS = 2  # Rows, or this share of them if that is more:
_STRAY_SHARE = 0.01
_STRAY_REACH = 1.25
_LOUD = 0.9  # A quantile of the rows' noise.
# Small errors of sound parts can add up, over a model, to this multiple of the limits.
_SLACK_OF_SOUND_PARTS = 3.0
_LEAST_OF_TF32 = 1 / 3  # The share of its noise that TF32 is sure to give.
_OUTPUTS = "the logprobs"


class JudgedOutputs(NamedTuple):
    finding: Finding
    requests: tuple[RequestResult, ...]
    gaps: tuple[Skipped, ...] = ()  # Such as the rows that were excused.
    experts_used: float | None = None  # The share that some token was routed to.
    # Whether they lie within what sound parts add up to, or with True, parts in bfloat16.
    could_add_up: Callable[[bool], bool] = lambda is_coarse: False


class FreePass:
    def __init__(
        self,
        reference: ReferenceModel,
        subjects: Sequence[Subject],
        roundings: Roundings | None = None,
    ) -> None:
        self._reference = reference
        self._subjects = subjects
        self._roundings = roundings or reference.roundings
        self._rows: dict[int, Rows] = {}
        self._experts: dict[object, Tensor] = {}  # By router, a mask of those that were used.

    def runs(self) -> Iterator[Run]:
        noisy = [self._roundings] * NOISY_RUNS
        for subject in self._subjects:
            note = functools.partial(self._note, subject)
            yield from Trial(self._reference, subject, Unguided(), note, noisy).runs()

    def _note(self, subject: Subject, meeting: Meeting) -> None:
        rows = meeting.rows(subject.number, self._roundings.of_ops)
        self._rows[subject.number] = rows
        if len(rows):  # Through attention, every earlier token has a say in these logits.
            tokens = torch.arange(int(rows.position.max()) + 1)
            model = self._reference.model
            for router, used in routing.used_experts(model, meeting.choices, tokens).items():
                self._experts[router] = used | self._experts.get(router, used)

    def _joined(self) -> Rows:
        return Rows.joined(list(self._rows.values()))

    def _with_noise(self, roundings: Roundings) -> Rows:
        """Noise cannot just be scaled, since a coarser router has more ties."""
        again = FreePass(self._reference, self._subjects, roundings)
        (error,) = self._reference.run_apart([list(again.runs())])
        # If that fails, the wider noise excuses nothing.
        return again._joined() if error is None else self._joined()

    def judge(self, answers: Sequence[Answer]) -> JudgedOutputs:
        """`answers` stand at their subjects' numbers."""
        rows = self._joined()
        if not len(rows):
            evidence = ("The reference's own logits are not finite.",)
            return JudgedOutputs(Finding(Verdict.UNCHECKED, evidence=evidence), ())
        off = off_rows(rows, self._roundings.of_ops)
        not_greedy = _not_greedy(rows, answers)
        wrong = off.wrong | not_greedy
        excused = off.excused & ~wrong
        diagnosis = self._diagnose(rows, off.wrong, not_greedy)
        names = [answer.request.name for answer in answers]
        where = findings.where(rows, wrong, names) if wrong.any() else [_typical(rows)]
        judged = rows[~excused]
        finding = findings.finding_of(
            judged, diagnosis, allowed_noise(self._reference.formats), where
        )
        if len(judged):
            finding = replace(finding, budget_ratio=float(judged.ratio().max()) / _ROW_LIMIT)
        numbered = {number: answers[number] for number in sorted(self._rows)}
        requests = tuple(_by_request(rows, wrong, finding.verdict, numbered))
        used = list(self._experts.values())
        return JudgedOutputs(
            finding=finding,
            requests=requests,
            gaps=tuple(_gaps(rows, finding, requests, int(excused.sum()))),
            experts_used=float(torch.cat(used).float().mean()) if used else None,
            could_add_up=self._could_add_up,
        )

    def _could_add_up(self, is_coarse: bool) -> bool:
        roundings = self._roundings.coarser() if is_coarse else self._roundings
        rows = self._with_noise(roundings) if is_coarse else self._joined()
        # A gain would have shown in the logits, which are a part.
        noise = _SLACK_OF_SOUND_PARTS * rows.noise
        widened = replace(rows, noise=noise, gain=torch.zeros_like(rows.gain))
        return not off_rows(widened, roundings.of_ops).wrong.any()

    def _diagnose(self, rows: Rows, off: Tensor, not_greedy: Tensor) -> Diagnosis:
        failed = rows[off]
        if not failed.error.isfinite().all():
            evidence = "Some logprobs are not finite."
            return Diagnosis(Verdict.BUG, [Explanation("non_finite", evidence)])
        causes = []
        gain = failed.gain.median()
        left = (failed.error.square() - (gain * failed.size).square()).clamp(min=0).sqrt()
        is_gain = has_gain(failed, self._roundings.of_ops)
        if is_gain and (left / failed.noise).median() < _PHASE_LIMIT:
            causes.append(
                Explanation("gain", f"The logits are {1 + gain:.4g} times the right ones.")
            )
        if not_greedy.any():
            evidence = "At temperature 0, the engine chose tokens that its own logprobs rank lower."
            causes.append(Explanation("sampling", evidence))
        if causes:
            return Diagnosis(Verdict.BUG, causes)
        if not off.any():
            return JUST_ROUNDING
        if self._is_tf32(rows, off):
            evidence = "The error is beyond float32's, and of the size that TF32 gives."
            return Diagnosis(Verdict.PRECISION_LOSS, [Explanation("coarser_dtype", evidence)])
        return Diagnosis(Verdict.BUG)

    def _is_tf32(self, rows: Rows, off: Tensor) -> bool:
        rounding = self._roundings.of_ops
        if rounding >= FLOAT16 or not coarseness.is_widespread(rows.ratio(), off):
            return False
        # Noise grows in proportion to the rounding.
        if not _LEAST_OF_TF32 <= rows.ratio()[off].median() * rounding / FLOAT16 <= _REQUEST_LIMIT:
            return False
        return not off_rows(self._with_noise(self._roundings.in_tf32()), FLOAT16).wrong.any()


def beside_parts(outputs: JudgedOutputs, parts: Sequence[PartResult]) -> JudgedOutputs:
    """The outputs' verdict, given the verdicts on the parts of the very same run.

    If no part is wrong, outputs that are off by what such parts can add up to are no bug.
    """
    verdicts = {part.finding.verdict for part in parts}
    finding = outputs.finding
    if finding.verdict != Verdict.BUG or set(finding.causes) - {"gain"}:
        return outputs
    if not verdicts or verdicts & {Verdict.BUG, Verdict.UNCHECKED}:
        return outputs
    is_coarse = Verdict.PRECISION_LOSS in verdicts
    if not outputs.could_add_up(is_coarse):
        return outputs
    sizes = finding.evidence[len(finding.causes) :]
    gaps = outputs.gaps
    if is_coarse:
        evidence = ("The error is of the size that the coarser parts give.", *sizes)
        verdict = Verdict.PRECISION_LOSS
        finding = replace(finding, verdict=verdict, causes=("coarser_dtype",), evidence=evidence)
    else:
        why = "every part is right, and this model magnifies their rounding"
        evidence = (f"Not checked: {why}.", *sizes)
        finding = replace(finding, verdict=Verdict.UNCHECKED, causes=(), evidence=evidence)
        gaps = (*gaps, Skipped(Reason.TOO_NOISY, _OUTPUTS, why))
    requests = [
        replace(x, verdict=finding.verdict) if x.wrong_positions else x for x in outputs.requests
    ]
    return outputs._replace(finding=finding, requests=tuple(requests), gaps=gaps)


class OffRows(NamedTuple):
    """Masks over rows."""

    wrong: Tensor
    excused: Tensor  # Far off, but another routing within rounding explains it.


def off_rows(rows: Rows, rounding: float) -> OffRows:
    ratio = rows.ratio()
    loud = rows.noise.quantile(_LOUD)
    if (rows.reach > rows.noise).any():
        is_far, wrong = _far_rows_with_routers(rows)
    else:
        is_far = (ratio > _ROW_LIMIT) & (rows.error > _OVER_ANY_NOISE * rows.noise.max())
        wrong = is_far.clone()
    wrong |= ~rows.error.isfinite()

    def test(group: Tensor, limit: float) -> None:
        if group.sum() < MIN_GROUP or ratio[group].median() <= limit:
            return
        is_unexplained = (rows.unexplained / rows.budget())[group].median() > limit
        if is_unexplained or rows.error[group].median() > loud:
            wrong[group] = True

    for phase in rows.phases():
        test(phase, _PHASE_LIMIT if phase.sum() >= _LARGE_GROUP else _REQUEST_LIMIT)
        if shows_gain(rows[phase], rounding) and not wrong[phase].any():
            wrong[phase] = True
        for request in rows.requests_in(phase):
            test(request, _REQUEST_LIMIT)
    return OffRows(wrong, is_far & ~wrong)


def _far_rows_with_routers(rows: Rows) -> tuple[Tensor, Tensor]:
    """The rows that are far off, and those of them that no other routing explains.

    Another expert moves a row, and through attention those after it, by far more than rounding.
    """
    # A tied row's noise may hold another routing, which its reach has already.
    limit = _ROW_LIMIT * (rows.noise * ~rows.is_tied).clamp(min=rows.noise.median())
    is_beyond = rows.unexplained > limit
    # One rerouted token can tip another, in ways that no run met. That is rare, and moves a row
    # about as far as rerouting moves its like.
    furthest = torch.where(
        rows.is_tied, (rows.reach * rows.is_tied).max(), (rows.reach * ~rows.is_tied).max()
    )
    is_stray = is_beyond & (rows.error <= _STRAY_REACH * furthest + limit)
    if is_stray.sum() <= max(_STRAYS, _STRAY_SHARE * len(rows)):
        is_beyond = is_beyond & ~is_stray
    return rows.error > limit, is_beyond


def _gaps(
    rows: Rows, finding: Finding, requests: Sequence[RequestResult], num_excused: int
) -> Iterator[Skipped]:
    if num_excused:
        why = "other experts, within the router's rounding, explain them"
        yield Skipped(Reason.ROUTER_TIE, f"{num_excused:,} of {len(rows):,} rows of logprobs", why)
    if finding.verdict == Verdict.UNCHECKED:
        yield Skipped(Reason.TOO_NOISY, _OUTPUTS, findings.too_wide(rows))
        return
    for request in requests:
        if request.verdict == Verdict.UNCHECKED and request.positions:
            yield Skipped(
                Reason.TOO_NOISY,
                f"{_OUTPUTS} of {request.name}",
                "their noise is so wide that no error shows",
            )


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


def _typical(rows: Rows) -> str:
    ratio = rows.ratio().median()
    return f"Over {len(rows):,} tokens, the error is typically {ratio:.2g} times the noise."


def _by_request(
    rows: Rows, wrong: Tensor, verdict: Verdict, answers: Mapping[int, Answer]
) -> Iterator[RequestResult]:
    ratio = rows.ratio()
    for number, answer in answers.items():
        own = rows.request == number
        is_checked = verdict != Verdict.UNCHECKED and own.any() and rows[own].could_fail()
        passed = Verdict.ROUNDING if is_checked else Verdict.UNCHECKED
        yield RequestResult(
            name=answer.request.name,
            verdict=verdict if wrong[own].any() else passed,
            prompt_length=len(answer.prompt),
            traits=traits_of(answer),
            positions=tuple(rows.position[own].tolist()),
            ratios=tuple(ratio[own].tolist()),
            wrong_positions=tuple(rows.position[own & wrong].tolist()),
        )
