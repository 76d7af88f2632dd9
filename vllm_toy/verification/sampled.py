"""Judges single tokens of a recording: those of a compiled engine, and a long prompt's sample.

This is shadow mode's method. The reference follows each token without its history, from one
attention kernel to the next, and the kernels are judged apart.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from vllm_toy.oracle.attention.layer_options import AttentionOptions, read_options
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.modules import findings
from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.batch import Batch
from vllm_toy.oracle.modules.live.evidence import WholeRequests
from vllm_toy.oracle.modules.live.judging import FailedPart, JudgedSample, LiveJudge
from vllm_toy.oracle.modules.sample import Sample
from vllm_toy.reference import attention
from vllm_toy.reference.layout import PartId, PartKind, last_name, parent_of
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import allowed_noise
from vllm_toy.reference.source import NoReference
from vllm_toy.results.report import PartResult, RequestResult, joined_parts
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.text import counted
from vllm_toy.trace.recording import FLOAT8_QUERY, Recording, RecordingIndex, kernel_module
from vllm_toy.verification.exchange import Answer, Depth, Progress
from vllm_toy.verification.kernels import KernelJudge
from vllm_toy.verification.recorded import RecordedRequests
from vllm_toy.verification.tokens import KERNEL_SLOTS, RecordedTokens
from vllm_toy.verification.traits import traits_of

WHOLE_UP_TO = 2500
# Without a path, a sample says nothing of the parts with state, so it has to save more.
_WHOLE_WITHOUT_A_PATH = 8600
_NO_SINGLE_TOKENS = "transformers' model of this family cannot take attention's result from outside"


def whole_up_to(reference: ReferenceModel, has_path: bool) -> int:
    """Return the length beyond which only a sample of a prompt's rows is recorded and judged."""
    layer_types = getattr(reference.model.config.get_text_config(), "layer_types", None) or ()
    is_plain = has_path and attention.fits(reference.model)
    return (
        WHOLE_UP_TO
        if is_plain and "chunked_attention" not in layer_types
        else _WHOLE_WITHOUT_A_PATH
    )


def is_sampled(answer: Answer, index: RecordingIndex) -> bool:
    """Whether the recording has only a sample of this request's rows."""
    is_long = index.whole_up_to is not None and len(answer.prompt) > index.whole_up_to
    return is_long and not answer.request.media


def shows_every_part(index: RecordingIndex, answers: Sequence[Answer]) -> bool:
    """Whether a recording holds all that its parts are judged by. This needs no reference."""
    if index.is_eager:
        return True
    has_path = index.whole_up_to == WHOLE_UP_TO
    kernels = (index.pieces.get(kernel_module(depth), {}) for depth in index.kernels.scales)
    if not has_path or not all(slots.keys() >= set(KERNEL_SLOTS) for slots in kernels):
        return False
    recorded = RecordedRequests(answers, index)
    return all(
        not x.request.media and recorded.holds_all_of(x)
        for x in answers
        if x.request.depth != Depth.NONE
    )


def why_no_path(reference: ReferenceModel, index: RecordingIndex) -> str | None:
    """Why no token of this compiled engine can be followed, if so."""
    if index.kernels.why_incomplete is not None:
        return f"compilation hides the modules, and of one layer {index.kernels.why_incomplete}"
    if not attention.fits(reference.model):
        return f"compilation hides the modules, and {_NO_SINGLE_TOKENS}"
    return None


class SampledPass:
    """Judges the recorded tokens of some requests. `skipped` says what they left out."""

    def __init__(
        self,
        reference: ReferenceModel,
        recordings: Sequence[Recording],
        answers: Sequence[Answer],
        batches: Sequence[Batch],
    ) -> None:
        self.skipped: list[Skipped] = []
        self._reference = reference
        self._answers = answers
        self._names = [answer.request.name for answer in answers]
        self._recorded = recorded = RecordedTokens(recordings, reference.modules)
        requests = RecordedRequests(answers, recorded.index)
        self._tokens = [
            recorded.tokens_of(batch, requests.sources_of(answers[batch.number]))
            for batch in batches
        ]
        self._sinks: dict[str, Tensor] = {}
        self._uncomputed: set[PartId] = set()
        self._ratios: dict[int, dict[int, float]] = {}  # Of the logits, by request and position.

    def unseen(self) -> list[Batch]:
        """Return the requests that lack rows which the recorder set out to keep."""
        lacking = []
        for batch, _, positions in self._tokens:
            answer = self._answers[batch.number]
            first = answer.num_cached
            if is_sampled(answer, self._recorded.index):
                first = len(answer.prompt) - 1
            if not set(positions).issuperset(range(first, len(batch.token_ids))):
                lacking.append(batch)
        return lacking

    def judge(self, save: Path | None, progress: Progress | None) -> list[PartResult]:
        judge = LiveJudge(self._reference, self._recorded.engine, WholeRequests())
        samples = self._recorded.in_samples(self._tokens)
        parts: list[PartResult] = []
        num_tied = 0
        for done, requests in enumerate(samples):
            if progress is not None:
                progress("Following single tokens", done, len(samples))
            sample = self._recorded.sample(requests)
            judged = judge.judge(sample)
            parts = joined_parts(parts, self._results(sample, judged))
            num_tied += judged.num_tied
            self._note(sample, judged)
            del sample, judged  # Before the next is read.
        if num_tied:
            why = "within rounding, the router may choose other experts"
            self.skipped.append(Skipped(Reason.ROUTER_TIE, counted(num_tied, "token"), why))
        if judge.left_out:
            self._hide("Q and K", "vLLM and transformers scale dynamic RoPE differently")
        if any(FLOAT8_QUERY in slots for slots in self._recorded.index.pieces.values()):
            self._hide("the queries", "the kernels get them in float8")
        return self._with_kernels(parts, save, progress)

    def request_result(self, batch: Batch, parts: Sequence[PartResult]) -> RequestResult:
        """Return a sampled request's result, which rests on its parts."""
        answer = self._answers[batch.number]
        ratios = self._ratios.get(batch.number, {})
        verdicts = [part.verdict for part in parts if answer.request.name in part.requests]
        passed = Verdict.ROUNDING if ratios else Verdict.UNCHECKED
        return RequestResult(
            name=answer.request.name,
            verdict=max([passed, *verdicts], key=lambda verdict: verdict.severity),
            prompt_length=len(answer.prompt),
            traits=traits_of(answer),
            positions=tuple(ratios),
            ratios=tuple(ratios.values()),
        )

    def num_rows(self, batch: Batch) -> int:
        return sum(len(tokens.positions) for tokens in self._tokens if tokens.batch is batch)

    def _hide(self, what: str, why: str) -> None:
        """List what only whole requests of an eager engine show."""
        if self._recorded.index.is_eager:
            self.skipped.append(Skipped(Reason.ROWS_SAMPLED, f"on long prompts, {what}", why))
        else:
            self.skipped.append(Skipped(Reason.PARTS_HIDDEN, what, why))

    def _note(self, sample: Sample, judged: JudgedSample) -> None:
        self._sinks |= judged.replay.sinks
        self._uncomputed |= judged.replay.uncomputed
        if judged.output_ratios is not None:
            rows = sample.tensors[keys.REQUESTS], sample.tensors[keys.POSITIONS]
            is_judged = ~judged.output_ratios.isnan()
            columns = (x[is_judged].tolist() for x in (*rows, judged.output_ratios))
            for request, position, ratio in zip(*columns, strict=True):
                self._ratios.setdefault(request, {})[position] = ratio

    def _results(self, sample: Sample, judged: JudgedSample) -> Iterator[PartResult]:
        failures = {failure.part: failure for failure in judged.failures}
        noise = allowed_noise(self._reference.formats)
        for part in {**judged.replay.attribution.parts, **failures}:
            score = judged.by_part.get(part)
            if part in failures:
                yield self._failure(sample, failures[part])
            elif score is None:
                why = "a fault before it hides it" if failures else "no token could be judged there"
                yield unchecked_part(part, why)
            else:
                finding = Finding(
                    Verdict.ROUNDING,
                    max_abs_error=score.max_abs_error,
                    relative_error=score.relative_error,
                    budget_ratio=score.ratio,
                    rows=score.rows,
                    dtype=noise,
                )
                yield PartResult(part.name, part.kind, finding, part.layer)

    def _failure(self, sample: Sample, failure: FailedPart) -> PartResult:
        part, finding, tokens = failure
        request, position, is_decode = (
            sample.tensors[name][tokens] for name in (keys.REQUESTS, keys.POSITIONS, keys.IS_DECODE)
        )
        rows = findings.which_rows(request, position, self._names)
        return PartResult(
            name=part.name,
            kind=part.kind,
            finding=replace(finding, evidence=(*finding.evidence, rows)),
            layer=part.layer,
            phases=findings.phases_of(is_decode),
            requests=tuple(self._names[number] for number in request.unique().tolist()),
        )

    def _with_kernels(
        self, parts: Sequence[PartResult], save: Path | None, progress: Progress | None
    ) -> list[PartResult]:
        """Judge each attention part's kernel. Unless that is done, the part does not pass."""
        judge = KernelJudge(self._recorded, self._reference.formats, self._names, save)
        requests = [tokens for tokens in self._tokens if tokens.positions]
        results = []
        unjudged: dict[str, int] = {}  # By reason.
        for done, result in enumerate(parts):
            if progress is not None:
                progress("Judging the attention kernels", done, len(parts))
            mapped = self._reference.modules.parts.get(result.name)
            if mapped is None or not mapped.has_state:
                results.append(result)
                continue
            part = mapped.id
            why = self._why_no_kernel(part)
            found = []
            if why is None:
                depth = _depth(part)
                sinks = self._sinks.get(part.name)
                found = list(judge.judge(part, depth, self._options[depth], sinks, requests))
            kernel = functools.reduce(
                PartResult.joined, found, unchecked_part(part, why or "no rows")
            )
            results.append(_both(kernel, result))
            if why is not None:
                unjudged[why] = unjudged.get(why, 0) + 1
        for why, count in unjudged.items():
            self._hide(f"{counted(count, 'part')} with state", why)
        if judge.unjudged:
            what = f"attention in some rows of {counted(len(judge.unjudged), 'request')}"
            self._hide(what, "the kernels were not seen to get all of their keys")
        return results

    def _why_no_kernel(self, part: PartId) -> str | None:
        kernels = self._recorded.kernels
        is_in_decoder = parent_of(part.layer or "") == self._reference.modules.decoder
        if not is_in_decoder or part.kind != PartKind.ATTENTION or part in self._uncomputed:
            return "they depend on all earlier tokens, and only plain attention shows what it read"
        if _depth(part) not in kernels.scales:
            return kernels.why_incomplete or "the engine has no such kernel"
        if _depth(part) not in self._options:
            return "no plain causal attention was found in transformers' layer"
        return None

    @functools.cached_property
    def _options(self) -> Mapping[int, AttentionOptions]:
        """By depth, the window and softcap that transformers applies."""
        try:
            layers = read_options(self._reference.checkpoint.source).layers
        except NoReference:
            return {}
        return {key[0]: layer.options for key, layer in layers.items() if len(key) == 1}


def _depth(part: PartId) -> int:
    return int(last_name(part.layer or ""))


def unchecked_part(part: PartId, why: str) -> PartResult:
    return PartResult(part.name, part.kind, findings.unchecked(why), part.layer)


def _both(kernel: PartResult, on_the_path: PartResult) -> PartResult:
    """Return an attention part's result. It passes only if its kernel and the rest of it do."""
    unchecked = [x for x in (kernel, on_the_path) if x.verdict == Verdict.UNCHECKED]
    joined = kernel.joined(on_the_path)
    if joined.verdict != Verdict.ROUNDING:
        return joined
    rows = on_the_path.finding.rows  # They are the same tokens.
    return next(iter(unchecked), replace(joined, finding=replace(joined.finding, rows=rows)))
