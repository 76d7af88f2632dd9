"""Judges the engine's logprobs against the reference's, on the engine's own tokens."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from vllm_toy.oracle.finding import JUST_ROUNDING, Diagnosis, Explanation, Finding, Verdict
from vllm_toy.oracle.modules import findings, precision
from vllm_toy.oracle.modules.activations import Activations
from vllm_toy.oracle.modules.batch import Batch, Logprobs
from vllm_toy.oracle.modules.judge import LOGPROBS, find_suspects, has_gain
from vllm_toy.oracle.modules.replay import NOISY_RUNS, Comparison, Replay
from vllm_toy.oracle.modules.row_errors import RowErrors, measure, median
from vllm_toy.reference import routing
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import FLOAT16, Roundings
from vllm_toy.reference.run import Run
from vllm_toy.results.report import PartResult, RequestResult
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.text import listed
from vllm_toy.verification.batches import in_groups, probes_among, with_equal_tokens
from vllm_toy.verification.exchange import Answer
from vllm_toy.verification.traits import traits_of

# Small errors of sound parts can add up, over a model, to this multiple of the limits.
_SLACK_OF_SOUND_PARTS = 3.0
_LEAST_OF_TF32 = 1 / 3  # The share of its noise that TF32 is sure to give.
_OUTPUTS = "the logprobs"


class JudgedOutputs(NamedTuple):
    finding: Finding
    requests: tuple[RequestResult, ...]
    skipped: tuple[Skipped, ...] = ()  # Such as the rows that were excused.
    experts_used: float | None = None  # The share that some token was routed to.
    # Whether they lie within what sound parts add up to, or with True, parts in bfloat16.
    could_add_up: Callable[[bool], bool] = lambda is_coarse: False


class EndToEndPass:
    """Runs the reference by itself on the engine's tokens, and compares only the outputs.

    Every request gets an exact run, and is screened with the noise of a few probes. Those that do
    not pass so get noisy runs of their own.
    """

    def __init__(self, reference: ReferenceModel, roundings: Roundings | None = None) -> None:
        self._reference = reference
        self._roundings = roundings or reference.roundings
        self._batches: dict[int, Batch] = {}  # These three are by request.
        self._errors: dict[int, RowErrors] = {}
        self._probed: dict[int, RowErrors] = {}
        self._screened: set[int] = set()
        self._experts: dict[object, Tensor] = {}  # By router, a mask of those that were used.

    def screening_runs(
        self, batches: Sequence[Batch], needs_probes: bool = True
    ) -> dict[int, list[Run]]:
        """Return the first forward passes to make, by request. Twins share those of the first."""
        has_noise = bool(self._probed) and not needs_probes
        probes = set() if has_noise else probes_among(batches)
        self._screened.update(batch.number for batch in batches)
        return {
            twins[0].number: self._runs(twins, int(any(x.number in probes for x in twins)))
            for twins in with_equal_tokens(batches)
        }

    def closer_runs(self, batches: Sequence[Batch]) -> dict[int, list[Run]]:
        """Return the forward passes that measure each request's own noise."""
        for batch in batches:  # Until these succeed, nothing is known of it.
            self._screened.discard(batch.number)
            self._errors.pop(batch.number, None)
        return {x[0].number: self._runs(x, NOISY_RUNS) for x in with_equal_tokens(batches)}

    def doubtful(self, trusts_routers: bool) -> list[Batch]:
        """Return the requests that the screen does not pass.

        With `trusts_routers`, a row may move as far as another routing moved the probes' rows.
        """
        if not self._screened & self._errors.keys():
            return []
        errors = self._joined()
        if not len(errors):
            return []
        suspects = find_suspects(errors, LOGPROBS, self._roundings.of_ops)
        in_doubt = suspects.wrong if trusts_routers else suspects.wrong | suspects.excused
        numbers = self._screened.intersection(errors.request[in_doubt].tolist())
        return [self._batches[number] for number in sorted(numbers)]

    def _runs(self, twins: Sequence[Batch], num_noisy: int) -> list[Run]:
        self._batches |= {batch.number: batch for batch in twins}
        outputs = Logprobs(
            *map(torch.cat, zip(*(cast(Logprobs, x.outputs) for x in twins), strict=True))
        )
        batch = replace(twins[0], outputs=outputs)
        note = functools.partial(self._note, twins)
        noisy = [self._roundings] * num_noisy
        return Replay(self._reference, batch, Activations(), noisy, on_comparison=note).runs()

    def _note(self, twins: Sequence[Batch], comparison: Comparison) -> None:
        (errors,) = measure(comparison, self._roundings)
        numbers = [torch.full_like(x.outputs.positions, x.number) for x in twins]
        errors = replace(errors, request=torch.cat(numbers)).judged()
        for request in (x.number for x in twins):
            self._errors[request] = errors[errors.request == request]
            if comparison.deviations and request in self._screened:
                self._probed[request] = self._errors[request]
        if len(errors):  # Through attention, every earlier token has a say in these outputs.
            tokens = torch.arange(int(errors.position.max()) + 1)
            model = self._reference.model
            for router, used in routing.used_experts(model, comparison.choices, tokens).items():
                self._experts[router] = used | self._experts.get(router, used)

    def _joined(self) -> RowErrors:
        by_request = dict(sorted(self._errors.items()))
        probed = RowErrors.joined(list(self._probed.values())) if self._probed else None
        if probed is not None and len(probed):
            for number in self._screened & by_request.keys():
                by_request[number] = _as_probed(by_request[number], probed)
        return RowErrors.joined(list(by_request.values()))

    def _with_noise(self, roundings: Roundings) -> RowErrors:
        """Measure again under another noise. Scaling is not enough: it changes the ties."""
        again = EndToEndPass(self._reference, roundings)
        for group in in_groups([self._batches[number] for number in sorted(self._errors)]):
            if any(self._reference.run_apart(list(again.closer_runs(group).values()))):
                return self._joined()  # Then the wider noise excuses nothing.
        return again._joined()

    @property
    def has_compared(self) -> bool:
        return bool(self._errors)

    def judge(self, answers: Sequence[Answer]) -> JudgedOutputs:
        """Judge the outputs after the runs. `answers` stand at their batches' numbers."""
        errors = self._joined()
        if not len(errors):
            evidence = ("The reference's own logits are not finite.",)
            return JudgedOutputs(Finding(Verdict.UNCHECKED, evidence=evidence), ())
        suspects = find_suspects(errors, LOGPROBS, self._roundings.of_ops)
        wrong = suspects.wrong
        excused = suspects.excused & ~wrong
        diagnosis = self._diagnose(errors, wrong)
        names = [answer.request.name for answer in answers]
        where = findings.where(errors, wrong, names) if wrong.any() else [_typical(errors)]
        formats = self._reference.formats
        finding = findings.finding_of(errors[~excused], diagnosis, LOGPROBS, formats, where)
        numbered = {number: answers[number] for number in sorted(self._errors)}
        requests = tuple(_by_request(errors, wrong, finding.verdict, numbered))
        used = list(self._experts.values())
        return JudgedOutputs(
            finding=finding,
            requests=requests,
            skipped=tuple(_skipped(errors, finding, requests, int(excused.sum()))),
            experts_used=float(torch.cat(used).float().mean()) if used else None,
            could_add_up=self._could_add_up,
        )

    def _could_add_up(self, is_coarse: bool) -> bool:
        roundings = self._roundings.coarser() if is_coarse else self._roundings
        errors = self._with_noise(roundings) if is_coarse else self._joined()
        # A gain would have shown in the logits, which are a part.
        noise = _SLACK_OF_SOUND_PARTS * errors.noise
        widened = replace(errors, noise=noise, gain=torch.zeros_like(errors.gain))
        return not find_suspects(widened, LOGPROBS, roundings.of_ops).wrong.any()

    def _diagnose(self, errors: RowErrors, off: Tensor) -> Diagnosis:
        failed = errors[off]
        if not failed.error.isfinite().all():
            evidence = "Some logprobs are not finite."
            return Diagnosis(Verdict.BUG, [Explanation("non_finite", evidence)])
        gain, left = failed.without_gain()
        is_gain = has_gain(failed, self._roundings.of_ops)
        if is_gain and median(left / failed.noise) < LOGPROBS.large_median:
            evidence = f"The logits are {1 + gain:.4g} times the right ones."
            return Diagnosis(Verdict.BUG, [Explanation("gain", evidence)])
        if not off.any():
            return JUST_ROUNDING
        if self._is_tf32(errors, off):
            evidence = "The error is beyond float32's, and of the size that TF32 gives."
            return Diagnosis(Verdict.PRECISION_LOSS, [Explanation("coarser_dtype", evidence)])
        return Diagnosis(Verdict.BUG)

    def _is_tf32(self, errors: RowErrors, off: Tensor) -> bool:
        rounding = self._roundings.of_ops
        if rounding >= FLOAT16 or not precision.is_widespread(errors.ratio(), off):
            return False
        # Noise grows in proportion to the rounding.
        if (
            not _LEAST_OF_TF32
            <= errors.ratio()[off].median() * rounding / FLOAT16
            <= LOGPROBS.median
        ):
            return False
        in_tf32 = self._with_noise(self._roundings.in_tf32())
        return not find_suspects(in_tf32, LOGPROBS, FLOAT16).wrong.any()


def _as_probed(errors: RowErrors, probed: RowErrors) -> RowErrors:
    """Give screened rows the probes' typical noise, and their furthest move under a rerouting."""
    reach = probed.reach.max().expand_as(errors.reach)
    is_tied = torch.zeros_like(errors.is_tied)
    return replace(
        errors.with_noise_of(probed, grows_with_size=False),
        reach=reach,
        unexplained=routing.unexplained(errors.error, errors.error, reach, is_tied),
        is_tied=is_tied,
    )


def beside_parts(outputs: JudgedOutputs, parts: Sequence[PartResult]) -> JudgedOutputs:
    """Return the outputs' verdict, given the verdicts on the parts of the very same run.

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
    skipped = outputs.skipped
    if is_coarse:
        evidence = ("The error is of the size that the coarser parts give.", *sizes)
        verdict = Verdict.PRECISION_LOSS
        finding = replace(finding, verdict=verdict, causes=("coarser_dtype",), evidence=evidence)
    else:
        why = "every part is right, and this model magnifies their rounding"
        evidence = (f"Not checked: {why}.", *sizes)
        finding = replace(finding, verdict=Verdict.UNCHECKED, causes=(), evidence=evidence)
        skipped = (*skipped, Skipped(Reason.TOO_NOISY, _OUTPUTS, why))
    requests = [
        replace(x, verdict=finding.verdict) if x.wrong_positions else x for x in outputs.requests
    ]
    return outputs._replace(finding=finding, requests=tuple(requests), skipped=skipped)


def _skipped(
    errors: RowErrors, finding: Finding, requests: Sequence[RequestResult], num_excused: int
) -> Iterator[Skipped]:
    if num_excused:
        why = "other experts, within the router's rounding, explain them"
        yield Skipped(
            Reason.ROUTER_TIE, f"{num_excused:,} of {len(errors):,} rows of logprobs", why
        )
    names = [x.name for x in requests if x.verdict == Verdict.UNCHECKED and x.positions]
    if finding.verdict == Verdict.UNCHECKED:
        yield Skipped(Reason.TOO_NOISY, _OUTPUTS, findings.too_wide(errors))
    elif names:
        why = "their noise is so wide that no error shows"
        yield Skipped(Reason.TOO_NOISY, f"{_OUTPUTS} of {listed(names)}", why)


def _typical(errors: RowErrors) -> str:
    ratio = errors.ratio().median()
    return f"Over {len(errors):,} tokens, the error is typically {ratio:.2g} times the noise."


def _by_request(
    errors: RowErrors, wrong: Tensor, verdict: Verdict, answers: Mapping[int, Answer]
) -> Iterator[RequestResult]:
    ratio = errors.ratio()
    for number, answer in answers.items():
        own = errors.request == number
        is_checked = verdict != Verdict.UNCHECKED and own.any() and errors[own].could_fail()
        passed = Verdict.ROUNDING if is_checked else Verdict.UNCHECKED
        yield RequestResult(
            name=answer.request.name,
            verdict=verdict if wrong[own].any() else passed,
            prompt_length=len(answer.prompt),
            traits=traits_of(answer),
            positions=tuple(errors.position[own].tolist()),
            ratios=tuple(ratio[own].tolist()),
            wrong_positions=tuple(errors.position[own & wrong].tolist()),
        )
