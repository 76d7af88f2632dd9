"""Turns an engine's answers, and its recordings if there are any, into a `Report`."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_toy.errors import is_out_of_memory
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.modules import boundaries
from vllm_toy.oracle.modules.batch import Batch
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.layout import PartId, PartKind
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.module_map import ModuleMap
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
from vllm_toy.verification.batches import batch_of
from vllm_toy.verification.exchange import Answer, Progress
from vllm_toy.verification.outputs import EndToEndPass, JudgedOutputs, beside_parts
from vllm_toy.verification.parts import PartJudge, TeacherForcedPass
from vllm_toy.verification.recorded import TokenSource, sources_of
from vllm_toy.verification.traits import shared_by_failures


def judge_answers(
    source: Source,
    formats: Formats,
    device: str,
    answers: Sequence[Answer],
    progress: Progress | None = None,
) -> Report:
    """Judge the outputs alone, which needs no vLLM."""
    try:
        reference = ReferenceModel(Checkpoint(source), formats)
        judging = Judging(reference, device, answers, progress)
        return judging.outputs_only("only the logprobs can be seen from outside")
    except NoReference as error:
        return nothing_checked(source.model, device, formats.dtype, str(error))


@dataclass
class Judging:
    """Judges one engine's answers.

    An error costs only the request or part that it hits. That is listed, and bars a pass.
    """

    reference: ReferenceModel
    device: str
    answers: Sequence[Answer]
    progress: Progress | None = None
    skipped: list[Skipped] = field(default_factory=list)
    _num_batches: int = field(default=0, init=False)

    def outputs_only(self, why_no_parts: str) -> Report:
        """Judge a run that never set out to check the parts."""
        outputs = self._outputs_alone(self._batches())
        return self._report(outputs, self._unchecked_parts(why_no_parts, Reason.PARTS_HIDDEN))

    def parts_lost(self, why: str) -> Report:
        """Judge a run that set out to check the parts and cannot. It does not pass."""
        outputs = self._outputs_alone(self._batches())
        return self._report(outputs, self._unchecked_parts(why))

    def with_parts(
        self, recordings: Sequence[Recording], save: Path | None, problem: str | None = None
    ) -> Report:
        """Judge the outputs and every part. `problem` says why recording failed, if it did."""
        if not recordings or len(recordings) < recordings[0].index.world_size:
            return self.parts_lost(problem or "a rank left no recording")
        if not recordings[0].index.is_eager:
            return self.outputs_only("compilation skips the taps; --enforce-eager keeps them")
        batches = self._batches()
        try:
            requests = self._recorded(batches, recordings)
            forced = TeacherForcedPass(self.reference, recordings, requests)
        except Exception as error:
            return self._report(self._outputs_alone(batches), self._unchecked_parts(_worded(error)))

        # Both replays go through the layers together, so that each layer is read once.
        free = EndToEndPass(self.reference, batches)
        free_errors, errors = self._run("Running the reference", free.runs(), forced.runs())
        outputs = self._outputs(free, free_errors, is_all=not forced.has_compared)
        if not forced.has_compared:
            why = next(map(_worded, errors.values()), problem or "no request was recorded")
            return self._report(outputs, self._unchecked_parts(why))
        self._lose_unreplayed([x for x in batches if x not in requests], errors, problem)

        try:
            forced = self._with_right_boundaries(forced, recordings, requests, set(errors))
            is_off = boundaries.are_mostly_far_off(forced.summaries)
        except Exception as error:  # Until the boundaries are known, no part can be blamed.
            return self._report(outputs, self._unchecked_parts(_worded(error)))
        if is_off and outputs.finding.verdict == Verdict.ROUNDING:
            why = "the engine's layers hold other values than transformers', to the same effect"
            return self._report(outputs, self._unchecked_parts(why))

        parts = self._judge_parts(forced, save, is_cut_short=bool(errors))
        if skipping := recordings[0].index.skipping:
            what = f"the prompts' tokens in the last {len(skipping)} layers"
            why = "--kv-sharing-fast-prefill skips them, so only decoded tokens are judged there"
            self.skipped.append(Skipped(Reason.UNSUPPORTED, what, why))
        elif not any(each.bars_a_pass for each in self.skipped):
            outputs = self._beside_parts(outputs, parts)
        return self._report(outputs, parts)

    def _run(self, title: str, *passes: dict[int, list[Run]]) -> list[dict[int, Exception]]:
        """Make the passes' runs, and return for each pass the errors that ended some requests."""
        progress = None if self.progress is None else functools.partial(self.progress, title)
        groups = [runs for by_request in passes for runs in by_request.values()]
        errors = iter(self.reference.run_apart(groups, progress))
        ended = [{number: next(errors) for number in by_request} for by_request in passes]
        return [{number: x for number, x in each.items() if x is not None} for each in ended]

    def _outputs_alone(self, batches: Sequence[Batch]) -> JudgedOutputs:
        free = EndToEndPass(self.reference, batches)
        (errors,) = self._run("Running the reference", free.runs())
        return self._outputs(free, errors, is_all=True)

    def _outputs(
        self, free: EndToEndPass, errors: dict[int, Exception], is_all: bool
    ) -> JudgedOutputs:
        """Judge the outputs. With `is_all` nothing else was judged, so an error may be raised."""
        first = next(iter(errors.values()), None)
        if first is not None and len(errors) == self._num_batches:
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
        self.skipped.append(Skipped(Reason.JUDGING_FAILED, what, why))

    def _lose_requests(self, prefix: str, reasons: dict[int, str]) -> None:
        for why in dict.fromkeys(reasons.values()):
            names = [self.answers[n].request.name for n, other in reasons.items() if other == why]
            self._lose(prefix + _listed(names), why)

    def _lose_unreplayed(
        self, unrecorded: Sequence[Batch], errors: dict[int, Exception], problem: str | None
    ) -> None:
        if problem is not None:
            self._lose("the rest of the recording", problem)
        why = problem or "some of its tokens went through no layer that was tapped"
        self._lose_requests("the parts on ", {batch.number: why for batch in unrecorded})
        self._lose_requests("some parts on ", {n: _worded(error) for n, error in errors.items()})

    def _batches(self) -> list[Batch]:
        batches = []
        errors = []
        for number, answer in enumerate(self.answers):
            try:
                batches.append(batch_of(number, answer, self.reference.checkpoint))
            except Exception as error:
                errors.append(attributed(error))
                self._lose(answer.request.name, _worded(error))
        if not batches:
            raise errors[-1] if errors else NoReference("there is no request to judge")
        self._num_batches = len(batches)
        return batches

    def _recorded(
        self, batches: Sequence[Batch], recordings: Sequence[Recording]
    ) -> dict[Batch, list[TokenSource]]:
        """Return the requests whose tokens are all in every rank's recording."""
        requests = {}
        for batch in batches:
            answer = self.answers[batch.number]
            by_rank = [sources_of(answer, self.answers, each.index) for each in recordings]
            if by_rank[0] is not None and None not in by_rank:
                requests[batch] = by_rank[0]
        return requests

    def _with_right_boundaries(
        self,
        forced: TeacherForcedPass,
        recordings: Sequence[Recording],
        requests: dict[Batch, list[TokenSource]],
        failed: set[int],
    ) -> TeacherForcedPass:
        """Replay without the doubtful points. `failed` requests are known to end in an error."""
        doubts = boundaries.find_doubts(forced.summaries)
        points = doubts.insides | doubts.outer
        if not points:
            return forced
        again = TeacherForcedPass(self.reference, recordings, requests, unshared=points)
        (errors,) = self._run("Comparing whole layers", again.runs())
        for number in errors.keys() - failed:
            raise errors[number]
        return again if boundaries.are_right_together(again.summaries, points) else forced

    def _judge_parts(
        self, forced: TeacherForcedPass, save: Path | None, is_cut_short: bool
    ) -> list[PartResult]:
        judge = PartJudge(forced, [answer.request.name for answer in self.answers], save)
        parts = []
        lost: dict[str, list[str]] = {}
        for done, (part, points) in enumerate(forced.by_part.items(), start=1):
            try:
                parts.append(judge.judge(part, points))
            except Exception as error:
                # The whole model has run, so whatever stops a second look is our doing.
                why = _worded(own_error(error) if isinstance(error, NoReference) else error)
                lost.setdefault(why, []).append(part.name)
                parts.append(_unchecked_part(part, why))
            if self.progress is not None:
                self.progress("Judging the parts", done, len(forced.by_part))
        for why, names in lost.items():
            self._lose(_listed(names), why)
        self.skipped += _left_out(forced)
        if is_cut_short:
            reached = {part.name for part in parts}
            rest = [x for x in _listed_parts(self.reference.modules) if x.name not in reached]
            parts += [_unchecked_part(x, "an error ended the pass before it") for x in rest]
        return parts

    def _unchecked_parts(self, why: str, reason: Reason = Reason.PARTS_LOST) -> list[PartResult]:
        self.skipped.append(Skipped(reason, "the parts", why))
        return [_unchecked_part(part, why) for part in _listed_parts(self.reference.modules)]

    def _report(self, outputs: JudgedOutputs, parts: Sequence[PartResult]) -> Report:
        reference = self.reference
        has_images = any(answer.request.images for answer in self.answers)
        if reference.checkpoint.has_vision_tower and not has_images:
            why = "no request had an image"
            self.skipped.append(Skipped(Reason.PATH_NOT_TAKEN, "the vision tower", why))
        return Report(
            model=reference.checkpoint.source.model,
            device=self.device,
            dtype=reference.formats.dtype,
            outputs=outputs.finding,
            requests=outputs.requests,
            parts=tuple(parts),
            unchecked=(*self.skipped, *outputs.skipped),
            notes=shared_by_failures(outputs.requests),
            reach=_reach(self.answers, outputs, reference.formats),
        )


def _worded(error: Exception) -> str:
    return "memory ran out" if is_out_of_memory(error) else first_line(attributed(error))


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _unchecked(why: str) -> Finding:
    return Finding(Verdict.UNCHECKED, evidence=(f"Not checked: {why}.",))


def _unchecked_part(part: PartId, why: str) -> PartResult:
    return PartResult(part.name, part.kind, _unchecked(why), part.layer)


def _listed_parts(modules: ModuleMap) -> list[PartId]:
    """Return the parts that are listed when no replay has said which there are."""
    return [*(part.id for part in modules.parts.values() if part.id.layer), modules.output]


def _left_out(forced: TeacherForcedPass) -> Iterator[Skipped]:
    modules = forced.reference.modules
    whole = [x.name for x in forced.by_part if x.kind == PartKind.LAYER or x.name in modules.stacks]
    if whole:
        why = "the engine's modules do not line up with transformers', so they are judged together"
        is_lost = any(name in modules.decoders for name in whole)
        reason = Reason.LAYERS_MERGED if is_lost else Reason.PARTS_MERGED
        yield Skipped(reason, f"the single parts of {_listed(whole)}", why)
    excused = sum(int(at.suspects.excused.sum()) for x in forced.by_part.values() for at in x)
    if excused:
        why = "within rounding, the router may choose other experts"
        yield Skipped(Reason.ROUTER_TIE, f"{excused:,} rows", why)
    if forced.num_unjudged:
        why = "their inputs are not finite"
        yield Skipped(Reason.NOT_FINITE, f"{forced.num_unjudged:,} rows", why)
    parted = [each.parted_at for each in forced.activations.values() if each.parted_at]
    if parted:
        why = "the ranks hold different values from there on"
        yield Skipped(Reason.RANKS_DIVERGED, f"rows after {parted[0].module}", why)


def _reach(answers: Sequence[Answer], outputs: JudgedOutputs, formats: Formats) -> Reach | None:
    """Return how far the requests went whose logprobs were judged."""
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
