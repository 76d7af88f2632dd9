"""From an engine's answers, and its tapes if there are any, to a `Report`."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_toy.errors import is_out_of_memory
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.modules.batch import Subject
from vllm_toy.reference import layout
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.layout import LOGITS, PartId, PartKind
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import allowed_noise
from vllm_toy.reference.run import Run
from vllm_toy.reference.source import (
    Formats,
    NoReference,
    OwnError,
    Source,
    attributed,
    first_line,
    own_error,
)
from vllm_toy.results.report import PartResult, Reach, Report, nothing_checked
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.recording import Recording
from vllm_toy.verification import boundaries
from vllm_toy.verification.exchange import Answer, Progress
from vllm_toy.verification.guide import origins_of
from vllm_toy.verification.narrowing import shared_by_failures
from vllm_toy.verification.outputs import FreePass, JudgedOutputs, beside_parts
from vllm_toy.verification.parts import GuidedPass, PartJudge, Recorded
from vllm_toy.verification.subjects import subject_of


def judge_answers(
    source: Source,
    formats: Formats,
    device: str,
    answers: Sequence[Answer],
    progress: Progress | None = None,
) -> Report:
    """The outputs alone, which needs no vLLM."""
    try:
        reference = ReferenceModel(Checkpoint(source), formats)
        judging = Judging(reference, device, answers, progress)
        return judging.outputs_only("only the logprobs can be seen from outside")
    except NoReference as error:
        return nothing_checked(source.model, device, formats.dtype, str(error))


@dataclass
class Judging:
    """An error costs only the request or part that it hits. It is listed, and bars a pass."""

    reference: ReferenceModel
    device: str
    answers: Sequence[Answer]
    progress: Progress | None = None
    gaps: list[Skipped] = field(default_factory=list)
    _num_subjects: int = field(default=0, init=False)

    def outputs_only(self, why_no_parts: str) -> Report:
        """For a run that never set out to check the parts."""
        outputs = self._outputs_alone(self._subjects())
        return self._verification(outputs, self._unchecked_parts(why_no_parts, Reason.PARTS_HIDDEN))

    def parts_lost(self, why: str) -> Report:
        """For a run that set out to check the parts and cannot. It does not pass."""
        outputs = self._outputs_alone(self._subjects())
        return self._verification(outputs, self._unchecked_parts(why))

    def with_parts(
        self, tapes: Sequence[Recording], save: Path | None, problem: str | None = None
    ) -> Report:
        """`problem` says why the recording failed, if it did. What it holds is still judged."""
        if not tapes or len(tapes) < tapes[0].index.world_size:
            return self.parts_lost(problem or "a rank left no recording")
        subjects = self._subjects()
        free = FreePass(self.reference, subjects)
        try:
            requests = list(self._recorded(subjects, tapes))
            guided = GuidedPass(self.reference, tapes, requests)
        except Exception as error:
            outputs = self._outputs_alone(subjects)
            return self._verification(outputs, self._unchecked_parts(_worded(error)))
        groups = _by_request(free, subjects), _by_request(guided, subjects)
        free_errors, errors = self._run("Running the reference", *groups)
        outputs = self._outputs(free, free_errors, is_all=not guided.ledger.entries)
        if not guided.ledger.entries:
            why = next(map(_worded, errors.values()), problem or "no request was recorded")
            return self._verification(outputs, self._unchecked_parts(why))

        if problem is not None:
            self._lose("the rest of the recording", problem)
        unrecorded = {x.number for x in subjects} - {x.subject.number for x in requests}
        why = problem or "some of its tokens went through no layer that was tapped"
        self._lose_requests("the parts on ", dict.fromkeys(sorted(unrecorded), why))
        self._lose_requests("some parts on ", {n: _worded(error) for n, error in errors.items()})
        try:
            guided = self._with_right_boundaries(guided, tapes, requests, set(errors))
            is_off = boundaries.are_mostly_far_off(guided.ledger.entries)
        except Exception as error:  # Until the boundaries are known, no part can be blamed.
            return self._verification(outputs, self._unchecked_parts(_worded(error)))
        if is_off and outputs.finding.verdict == Verdict.ROUNDING:
            why = "the engine's layers hold other values than transformers', to the same effect"
            return self._verification(outputs, self._unchecked_parts(why))

        parts = self._judge_parts(guided, save, is_cut_short=bool(errors))
        skipping = tapes[0].index.skipping
        if skipping:
            why = "--kv-sharing-fast-prefill skips them, so only decoded tokens are judged there"
            self.gaps.append(
                Skipped(
                    Reason.UNSUPPORTED,
                    f"the prompts' tokens in the last {len(skipping)} layers",
                    why,
                )
            )
        elif not any(gap.bars_a_pass for gap in self.gaps):
            outputs = self._beside_parts(outputs, parts)
        return self._verification(outputs, parts)

    def _run(self, title: str, *passes: dict[int, list[Run]]) -> list[dict[int, Exception]]:
        """Each pass has its runs by request. Return, for each, the errors that ended some."""
        progress = None if self.progress is None else functools.partial(self.progress, title)
        groups = [runs for by_request in passes for runs in by_request.values()]
        errors = iter(self.reference.run_apart(groups, progress))
        ended = [{number: next(errors) for number in by_request} for by_request in passes]
        return [{number: x for number, x in each.items() if x is not None} for each in ended]

    def _outputs_alone(self, subjects: Sequence[Subject]) -> JudgedOutputs:
        free = FreePass(self.reference, subjects)
        (errors,) = self._run("Running the reference", _by_request(free, subjects))
        return self._outputs(free, errors, is_all=True)

    def _outputs(self, free: FreePass, errors: dict[int, Exception], is_all: bool) -> JudgedOutputs:
        """`is_all` says that nothing else was judged, so that an error loses no finding."""
        first = next(iter(errors.values()), None)
        if first is not None and len(errors) == self._num_subjects:
            if is_all and (is_out_of_memory(first) or not isinstance(first, OwnError)):
                raise first
            return self._no_outputs(_worded(first))
        self._lose_requests("the logprobs of ", {n: _worded(error) for n, error in errors.items()})
        try:
            return free.judge(self.answers)
        except Exception as error:
            return self._no_outputs(_worded(error))

    def _no_outputs(self, why: str) -> JudgedOutputs:
        self._lose("the logprobs", why)
        return JudgedOutputs(_unchecked(why), ())

    def _beside_parts(self, outputs: JudgedOutputs, parts: Sequence[PartResult]) -> JudgedOutputs:
        try:
            return beside_parts(outputs, parts)
        except Exception as error:
            self._lose("whether the parts' rounding explains the logprobs", _worded(error))
            return outputs

    def _lose(self, what: str, why: str) -> None:
        self.gaps.append(Skipped(Reason.JUDGING_FAILED, what, why))

    def _lose_requests(self, prefix: str, reasons: dict[int, str]) -> None:
        for why in dict.fromkeys(reasons.values()):
            names = [self.answers[n].request.name for n, other in reasons.items() if other == why]
            self._lose(prefix + _listed(names), why)

    def _subjects(self) -> list[Subject]:
        subjects = []
        errors = []
        for number, answer in enumerate(self.answers):
            try:
                subjects.append(subject_of(number, answer, self.reference.checkpoint))
            except Exception as error:
                errors.append(attributed(error))
                self._lose(answer.request.name, _worded(error))
        if not subjects:
            raise errors[-1] if errors else NoReference("there is no request to judge")
        self._num_subjects = len(subjects)
        return subjects

    def _recorded(
        self, subjects: Sequence[Subject], tapes: Sequence[Recording]
    ) -> Iterator[Recorded]:
        """The requests whose tokens are all on every rank's tape."""
        for subject in subjects:
            answer = self.answers[subject.number]
            by_rank = [origins_of(answer, self.answers, tape.index) for tape in tapes]
            if by_rank[0] is not None and None not in by_rank:
                yield Recorded(subject, by_rank[0])

    def _with_right_boundaries(
        self,
        guided: GuidedPass,
        tapes: Sequence[Recording],
        requests: Sequence[Recorded],
        failed: set[int],
    ) -> GuidedPass:
        """`failed` are the requests whose pass is already known to end in an error."""
        rounding = self.reference.roundings.of_ops
        doubtful = boundaries.doubtful(guided.ledger.entries, rounding)
        if not doubtful:
            return guided
        again = GuidedPass(self.reference, tapes, requests, whole=doubtful)
        subjects = [request.subject for request in requests]
        (errors,) = self._run("Comparing whole layers", _by_request(again, subjects))
        for number in errors.keys() - failed:
            raise errors[number]
        fits_better = boundaries.any_is_right(again.ledger.entries, doubtful.values(), rounding)
        return again if fits_better else guided

    def _judge_parts(
        self, guided: GuidedPass, save: Path | None, is_cut_short: bool
    ) -> list[PartResult]:
        judge = PartJudge(guided, [answer.request.name for answer in self.answers], save)
        entries = guided.ledger.entries
        parts = []
        lost: dict[str, list[str]] = {}
        for done, entry in enumerate(entries, start=1):
            try:
                parts.append(judge.judge(entry))
            except Exception as error:
                # The whole model has run, so whatever stops a second look is our doing.
                why = _worded(own_error(error) if isinstance(error, NoReference) else error)
                lost.setdefault(why, []).append(entry.part.name)
                parts.append(_unchecked_part(entry.part, why))
            if self.progress is not None:
                self.progress("Judging the parts", done, len(entries))
        for why, names in lost.items():
            self._lose(_listed(names), why)
        self.gaps += _left_out(guided, parts, judge.num_excused)
        if is_cut_short:
            reached = {part.name for part in parts}
            rest = [x for x in _listed_parts(self.reference) if x.name not in reached]
            parts += [_unchecked_part(x, "an error ended the pass before it") for x in rest]
        return parts

    def _unchecked_parts(self, why: str, reason: Reason = Reason.PARTS_LOST) -> list[PartResult]:
        self.gaps.append(Skipped(reason, "the parts", why))
        return [_unchecked_part(part, why) for part in _listed_parts(self.reference)]

    def _verification(self, outputs: JudgedOutputs, parts: Sequence[PartResult]) -> Report:
        reference = self.reference
        if reference.checkpoint.has_vision_tower and not any(
            x.request.images for x in self.answers
        ):
            self.gaps.append(
                Skipped(Reason.PATH_NOT_TAKEN, "the vision tower", "no request had an image")
            )
        return Report(
            model=reference.checkpoint.source.model,
            device=self.device,
            dtype=reference.formats.dtype,
            outputs=outputs.finding,
            requests=outputs.requests,
            parts=tuple(parts),
            unchecked=(*self.gaps, *outputs.gaps),
            notes=shared_by_failures(outputs.requests),
            reach=_reach(self.answers, outputs, reference.formats),
        )


def _by_request(source: FreePass | GuidedPass, subjects: Sequence[Subject]) -> dict[int, list[Run]]:
    numbers = {id(subject.inputs): subject.number for subject in subjects}
    runs: dict[int, list[Run]] = {}
    for run in source.runs():
        runs.setdefault(numbers[id(run.inputs)], []).append(run)
    return runs


def _worded(error: Exception) -> str:
    return "memory ran out" if is_out_of_memory(error) else first_line(attributed(error))


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _unchecked(why: str) -> Finding:
    return Finding(Verdict.UNCHECKED, evidence=(f"Not checked: {why}.",))


def _unchecked_part(part: PartId, why: str) -> PartResult:
    return PartResult(part.name, part.kind, _unchecked(why), part.layer)


def _listed_parts(reference: ReferenceModel) -> Iterator[PartId]:
    for path, layer in reference.layers.items():
        for name, part in layout.parts_of(layer, path).items():
            yield PartId(name, layout.kind_of(part), path)
    yield LOGITS


def _left_out(
    guided: GuidedPass, parts: Sequence[PartResult], num_excused: int
) -> Iterator[Skipped]:
    reference = guided.reference
    whole = [x.name for x in parts if x.kind == PartKind.LAYER or x.name in reference.stacks]
    if whole:
        why = "the engine's modules do not line up with transformers', so they are judged together"
        # All layers together say no more than the outputs do.
        is_lost = any(name in reference.decoders for name in whole)
        reason = Reason.LAYERS_MERGED if is_lost else Reason.PARTS_MERGED
        yield Skipped(reason, f"the single parts of {_listed(whole)}", why)
    if num_excused:
        yield Skipped(
            Reason.ROUTER_TIE,
            f"{num_excused:,} rows",
            "within rounding, the router may choose other experts",
        )
    if guided.ledger.num_unjudged:
        yield Skipped(
            Reason.NOT_FINITE, f"{guided.ledger.num_unjudged:,} rows", "their inputs are not finite"
        )
    parted = [guide.parted_at for guide in guided.guides.values() if guide.parted_at]
    if parted:
        why = "the ranks hold different values from there on"
        yield Skipped(Reason.RANKS_DIVERGED, f"rows after {parted[0].module}", why)


def _reach(answers: Sequence[Answer], outputs: JudgedOutputs, formats: Formats) -> Reach | None:
    """How far the requests went whose logprobs were judged."""
    names = {request.name for request in outputs.requests if request.positions}
    judged = [answer for answer in answers if answer.request.name in names]
    if not judged:
        return None
    return Reach(
        longest_request=max(len(answer.fed) for answer in judged),
        widest_batch=max(answer.request.batch_size for answer in judged),
        experts_used=outputs.experts_used,
        noise=allowed_noise(formats),
        max_logprob_error=outputs.finding.max_abs_error,
    )
