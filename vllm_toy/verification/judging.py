"""Turns an engine's answers, and its recordings if there are any, into a `Report`."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_toy.errors import is_out_of_memory
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.modules import boundaries, findings
from vllm_toy.oracle.modules.batch import Batch
from vllm_toy.reference.layout import PartId, PartKind
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.module_map import ModuleMap
from vllm_toy.reference.noise import allowed_noise
from vllm_toy.reference.run import Run
from vllm_toy.reference.source import (
    Formats,
    NoReference,
    OwnError,
    attributed,
    first_line,
    own_error,
)
from vllm_toy.results.report import (
    PartResult,
    Reach,
    Report,
    RequestResult,
    joined_parts,
)
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.recording import Recording, RecordingIndex
from vllm_toy.verification.batches import batch_of, in_groups
from vllm_toy.verification.exchange import Answer, Depth, Progress, Request
from vllm_toy.verification.outputs import EndToEndPass, JudgedOutputs, beside_parts
from vllm_toy.verification.parts import PartJudge, TeacherForcedPass
from vllm_toy.verification.recorded import RecordedRequests, TokenSource
from vllm_toy.verification.sampled import SampledPass, is_sampled, unchecked_part, why_no_path
from vllm_toy.verification.scheduler import false_hits, untaken_paths
from vllm_toy.verification.traits import Trait, shared_by_failures

_LOOKED_INTO = 8
_EAGER_SHOWS = "--enforce-eager shows them"
_TOO_LONG = "a long prompt is judged on a sample of its rows, with no pass from end to end"
_BY_PATH = (
    "Compilation hides the modules, so the parts were judged along each token's path, from one "
    "attention kernel to the next."
)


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

    def __post_init__(self) -> None:
        self._free = EndToEndPass(self.reference)
        self._free_errors: dict[int, Exception] = {}  # By request.
        self._parts: list[PartResult] = []
        self._sampled: list[RequestResult] = []  # The requests that had no pass from end to end.
        self._notes: list[str] = []
        self._num_excused = 0
        # Wrong logprobs stand in a request whose parts cannot be seen, so no part excuses them.
        self._is_doubt_left = False
        self._recordings: Sequence[Recording] = ()
        self._save: Path | None = None  # The folder for the cases of wrong parts.
        self._problem: str | None = None  # Why recording failed, if it did.

    def outputs_only(self, why_no_parts: str) -> Report:
        """Judge a run that never set out to check the parts."""
        self._screen_outputs(self._batches())
        self._leave_parts(why_no_parts, Reason.PARTS_HIDDEN)
        return self._report()

    def parts_lost(self, why: str) -> Report:
        """Judge a run that set out to check the parts and cannot. It does not pass."""
        self._screen_outputs(self._batches())
        self._leave_parts(why)
        return self._report()

    def with_parts(
        self, recordings: Sequence[Recording], save: Path | None, problem: str | None = None
    ) -> Report:
        """Judge the outputs and every part. `problem` says why recording failed, if it did."""
        if not recordings or len(recordings) < recordings[0].index.world_size:
            return self.parts_lost(problem or "a rank left no recording")
        index = recordings[0].index
        batches = self._batches()
        self._recordings = recordings
        self._save = save
        self._problem = problem
        deep = [x for x in batches if self._request(x).depth == Depth.PARTS]
        shallow = [x for x in batches if x not in deep]
        if index.is_eager:
            self._judge_eager(deep)
        else:
            self._screen_outputs([x for x in deep if not self._is_long(x)])
            self._judge_compiled(deep)
        self._screen_outputs(shallow, needs_probes=False)
        self._look_into(shallow)
        self.skipped += untaken_paths(self.answers, self._by_rank[0])
        if problem is not None and not any(x.reason == Reason.PARTS_LOST for x in self.skipped):
            self._lose("the rest of the recording", problem)
        if self._num_excused:
            why = "within rounding, the router may choose other experts"
            self.skipped.append(Skipped(Reason.ROUTER_TIE, f"{self._num_excused:,} rows", why))
        if index.skipping:
            what = f"the prompts' tokens in the last {len(index.skipping)} layers"
            why = "--kv-sharing-fast-prefill skips them, so only decoded tokens are judged there"
            self.skipped.append(Skipped(Reason.UNSUPPORTED, what, why))
        gaps = [x for x in self.skipped if x.bars_a_pass or x.reason == Reason.PARTS_HIDDEN]
        return self._report(has_all_parts=not gaps and not index.skipping)

    def _judge_eager(self, batches: Sequence[Batch]) -> None:
        for group in in_groups([x for x in batches if not self._is_long(x)]):
            self._judge_whole(group)
        self._judge_tokens([x for x in batches if self._is_long(x)])

    def _look_into(self, batches: Sequence[Batch]) -> None:
        """Judge the parts on some of these requests, whose logprobs alone do not pass."""
        verdicts = {part.verdict for part in self._parts}
        if not batches or Verdict.BUG in verdicts or verdicts <= {Verdict.UNCHECKED}:
            return
        try:
            self._settle_outputs(trusts_routers=verdicts == {Verdict.ROUNDING})
            results = self._free.judge(self.answers).requests if self._free.has_compared else ()
        except Exception:  # Judging the outputs meets it again, and reports it.
            return
        by_name = {x.name: x for x in results if x.verdict != Verdict.ROUNDING}
        doubtful = {x: by_name[name] for x in batches if (name := self._request(x).name) in by_name}
        seen = [
            batch
            for batch in doubtful
            if Trait.EMBEDDINGS not in self._request(batch).traits  # No module made its input.
            and self._by_rank[0].holds_all_of(self.answers[batch.number])
        ]
        chosen = sorted(seen, key=lambda x: -len(doubtful[x].wrong_positions))[:_LOOKED_INTO]
        self._is_doubt_left = any(
            doubtful[x].verdict == Verdict.BUG for x in doubtful.keys() - seen
        )
        if self._index.is_eager:
            self._judge_eager(chosen)
        else:
            self._judge_tokens([x for x in chosen if not self._request(x).media])

    def _judge_whole(self, batches: Sequence[Batch]) -> None:
        """Judge every row of these requests, which an eager engine ran, and their outputs."""
        unscreened = [x for x in batches if self._request(x).depth == Depth.PARTS]
        try:
            requests = self._recorded(batches)
            forced = TeacherForcedPass(self.reference, self._recordings, requests)
        except Exception as error:
            self._screen_outputs(unscreened)
            return self._leave_parts(_worded(error))

        # Both replays go through the layers together, so that each layer is read once.
        free_runs = self._free.screening_runs(unscreened)
        free_errors, errors = self._run("Running the reference", free_runs, forced.runs())
        self._free_errors |= free_errors
        if not forced.has_compared:
            why = next(map(_worded, errors.values()), self._problem or "no request was recorded")
            return self._leave_parts(why)
        self._lose_unrecorded([x for x in batches if x not in requests])
        self._lose_requests("some parts on ", {n: _worded(error) for n, error in errors.items()})

        try:
            forced = self._with_right_boundaries(forced, requests, set(errors))
            is_off = boundaries.are_mostly_far_off(forced.summaries)
            is_alike = is_off and self._are_outputs_right()
        except Exception as error:  # Until the boundaries are known, no part can be blamed.
            return self._leave_parts(_worded(error))
        if is_alike:
            why = "the engine's layers hold other values than transformers', to the same effect"
            return self._leave_parts(why)
        self._add(self._judge_parts(forced, is_cut_short=bool(errors)))

    def _judge_compiled(self, batches: Sequence[Batch]) -> None:
        why = why_no_path(self.reference, self._index)
        if why is not None:
            self._leave_parts(f"{why}; {_EAGER_SHOWS}", Reason.PARTS_HIDDEN)
            for batch in (x for x in batches if self._is_long(x)):
                what = f"the request {self._request(batch).name!r}"
                self.skipped.append(Skipped(Reason.PARTS_LOST, what, _TOO_LONG))
            return
        texts = [x for x in batches if not self._request(x).media]
        self._judge_tokens(texts)
        if len(texts) < len(batches):
            why = f"compilation hides them; {_EAGER_SHOWS}"
            self._leave_parts(why, Reason.PARTS_HIDDEN, "the tower, and the parts on images")
        if any(part.verdict != Verdict.UNCHECKED for part in self._parts):
            self._notes.append(_BY_PATH)

    def _judge_tokens(self, batches: Sequence[Batch]) -> None:
        """Judge these requests token by token, from the device's own keys and values."""
        if not batches:
            return
        index = self._index
        try:
            tokens = SampledPass(self.reference, self._recordings, self.answers, batches)
            parts = tokens.judge(self._save, self.progress)
        except Exception as error:
            # Then a path does not suit this family, and nothing is lost that it could have shown.
            is_unsuited = isinstance(error, NoReference) and not index.is_eager
            is_lost = not is_unsuited or any(self._is_long(x) for x in batches)
            reason = Reason.PARTS_LOST if is_lost else Reason.PARTS_HIDDEN
            return self._leave_parts(_worded(error), reason)
        self._add(parts)
        self.skipped += tokens.skipped
        unseen = tokens.unseen()
        if unseen and self._problem is None and index.kernels.why_unseen is not None:
            names = _listed([self._request(x).name for x in unseen])
            what = f"the parts on some tokens of {names}"
            self._leave_parts(index.kernels.why_unseen, Reason.PARTS_HIDDEN, what)
        elif unseen:
            self._lose_unrecorded(unseen)
        for batch in batches:
            if is_sampled(answer := self.answers[batch.number], index):
                self._sampled.append(tokens.request_result(batch, parts))
                rest = len(answer.fed) - tokens.num_rows(batch)
                what = f"{rest:,} of the {len(answer.fed):,} tokens of {answer.request.name!r}"
                reason = Reason.ROWS_SAMPLED if tokens.num_rows(batch) else Reason.PARTS_LOST
                self.skipped.append(Skipped(reason, what, _TOO_LONG))

    def _is_long(self, batch: Batch) -> bool:
        return is_sampled(self.answers[batch.number], self._index)

    def _request(self, batch: Batch) -> Request:
        return self.answers[batch.number].request

    @property
    def _index(self) -> RecordingIndex:
        return self._recordings[0].index

    @functools.cached_property
    def _by_rank(self) -> list[RecordedRequests]:
        return [RecordedRequests(self.answers, each.index) for each in self._recordings]

    def _add(self, parts: Sequence[PartResult]) -> None:
        self._parts = joined_parts(self._parts, parts)

    def _run(self, title: str, *passes: dict[int, list[Run]]) -> list[dict[int, Exception]]:
        """Make the passes' runs, and return for each pass the errors that ended some requests."""
        progress = None if self.progress is None else functools.partial(self.progress, title)
        groups = [runs for by_request in passes for runs in by_request.values()]
        errors = iter(self.reference.run_apart(groups, progress))
        ended = [{number: next(errors) for number in by_request} for by_request in passes]
        return [{number: x for number, x in each.items() if x is not None} for each in ended]

    def _screen_outputs(self, batches: Sequence[Batch], needs_probes: bool = True) -> None:
        for group in in_groups(batches):
            runs = self._free.screening_runs(group, needs_probes)
            (errors,) = self._run("Running the reference", runs)
            self._free_errors |= errors

    def _settle_outputs(self, trusts_routers: bool) -> None:
        """Measure the noise of every request whose outputs the screen does not pass."""
        while doubtful := self._free.doubtful(trusts_routers):
            for group in in_groups(doubtful):
                (errors,) = self._run("Measuring the noise", self._free.closer_runs(group))
                self._free_errors |= errors

    def _are_outputs_right(self) -> bool:
        self._settle_outputs(trusts_routers=False)
        free = self._free
        return free.has_compared and free.judge(self.answers).finding.verdict == Verdict.ROUNDING

    def _outputs(self, has_all_parts: bool) -> JudgedOutputs:
        """Judge the outputs. If nothing at all was judged, the reference's error is raised."""
        verdicts = {part.verdict for part in self._parts}
        are_parts_right = has_all_parts and verdicts == {Verdict.ROUNDING}
        try:
            self._settle_outputs(trusts_routers=are_parts_right)
            judged = self._free.judge(self.answers) if self._free.has_compared else None
        except Exception as error:
            return self._no_outputs(_worded(error))
        errors = self._free_errors
        if judged is not None:
            self._lose_requests("the logprobs of ", {n: _worded(x) for n, x in errors.items()})
            return (
                self._beside_parts(judged, self._parts)
                if has_all_parts and not self._is_doubt_left
                else judged
            )
        first = next(iter(errors.values()), None)
        if first is None:
            return JudgedOutputs(self._from_the_logits(are_parts_right), ())
        is_all = verdicts <= {Verdict.UNCHECKED}
        if is_all and (is_out_of_memory(first) or not isinstance(first, OwnError)):
            raise first
        return self._no_outputs(_worded(first))

    def _from_the_logits(self, are_parts_right: bool) -> Finding:
        """Return the verdict on the outputs where no request had a pass from end to end."""
        if not are_parts_right:
            return findings.unchecked(_TOO_LONG)
        evidence = ("Every part is right, and the logprobs follow from the last hidden state.",)
        return replace(self._parts[-1].finding, evidence=evidence)

    def _no_outputs(self, why: str) -> JudgedOutputs:
        self._lose("the logprobs", why)
        return JudgedOutputs(findings.unchecked(why), ())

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

    def _lose_unrecorded(self, batches: Sequence[Batch]) -> None:
        why = self._problem or "some of its tokens went through no layer that was tapped"
        self._lose_requests("the parts on ", {batch.number: why for batch in batches})

    def _batches(self) -> list[Batch]:
        batches = []
        errors = []
        for number, answer in enumerate(self.answers):
            if answer.request.depth == Depth.NONE:
                continue
            try:
                batches.append(batch_of(number, answer, self.reference.checkpoint))
            except Exception as error:
                errors.append(attributed(error))
                self._lose(answer.request.name, _worded(error))
        if not batches:
            raise errors[-1] if errors else NoReference("there is no request to judge")
        return batches

    def _recorded(self, batches: Sequence[Batch]) -> dict[Batch, list[TokenSource]]:
        """Return the requests whose tokens are all in every rank's recording."""
        by_rank = self._by_rank
        return {
            batch: by_rank[0].sources_of(self.answers[batch.number])
            for batch in batches
            if all(rank.holds_all_of(self.answers[batch.number]) for rank in by_rank)
        }

    def _with_right_boundaries(
        self,
        forced: TeacherForcedPass,
        requests: dict[Batch, list[TokenSource]],
        failed: set[int],
    ) -> TeacherForcedPass:
        """Replay without the doubtful points. `failed` requests are known to end in an error."""
        doubts = boundaries.find_doubts(forced.summaries)
        points = doubts.insides | doubts.outer
        if not points:
            return forced
        again = TeacherForcedPass(self.reference, self._recordings, requests, unshared=points)
        (errors,) = self._run("Comparing whole layers", again.runs())
        for number in errors.keys() - failed:
            raise errors[number]
        return again if boundaries.are_right_together(again.summaries, points) else forced

    def _judge_parts(self, forced: TeacherForcedPass, is_cut_short: bool) -> list[PartResult]:
        wrong = {part.name for part in self._parts if part.verdict == Verdict.BUG}
        judge = PartJudge(forced, [x.request.name for x in self.answers], self._save, len(wrong))
        parts = []
        lost: dict[str, list[str]] = {}
        for done, (part, points) in enumerate(forced.by_part.items(), start=1):
            try:  # An earlier group's bug needs no second diagnosis.
                parts.append(judge.judge(part, [] if part.name in wrong else points))
            except Exception as error:
                # The whole model has run, so whatever stops a second look is our doing.
                why = _worded(own_error(error) if isinstance(error, NoReference) else error)
                lost.setdefault(why, []).append(part.name)
                parts.append(unchecked_part(part, why))
            if self.progress is not None:
                self.progress("Judging the parts", done, len(forced.by_part))
        for why, names in lost.items():
            self._lose(_listed(names), why)
        self.skipped += _left_out(forced)
        self._num_excused += judge.num_excused
        if is_cut_short:
            reached = {part.name for part in parts}
            rest = [x for x in _listed_parts(self.reference.modules) if x.name not in reached]
            parts += [unchecked_part(x, "an error ended the pass before it") for x in rest]
        return parts

    def _leave_parts(
        self, why: str, reason: Reason = Reason.PARTS_LOST, what: str = "the parts"
    ) -> None:
        """List a gap, and as unchecked every part that has no result yet."""
        self.skipped.append(Skipped(reason, what, why))
        self._add([unchecked_part(part, why) for part in _listed_parts(self.reference.modules)])

    def _report(self, has_all_parts: bool = False) -> Report:
        reference = self.reference
        outputs = self._outputs(has_all_parts)
        names = [answer.request.name for answer in self.answers]
        requests = sorted([*outputs.requests, *self._sampled], key=lambda x: names.index(x.name))
        outputs = outputs._replace(requests=tuple(requests))
        sent = {item.modality for answer in self.answers for item in answer.request.media}
        if reference.checkpoint.has_audio_tower and "audio" not in sent:
            why = "no request had sound"
            self.skipped.append(Skipped(Reason.PATH_NOT_TAKEN, "the audio tower", why))
        if reference.checkpoint.has_vision_tower and not sent & {"image", "video"}:
            why = "no request had an image"
            self.skipped.append(Skipped(Reason.PATH_NOT_TAKEN, "the vision tower", why))
        if outputs.experts_used is not None and outputs.experts_used < 1:
            what = f"{math.ceil(100 * (1 - outputs.experts_used))}% of the experts"
            self.skipped.append(Skipped(Reason.PATH_NOT_TAKEN, what, "no judged token chose them"))
        cache = false_hits(self.answers, outputs.requests)
        return Report(
            model=reference.checkpoint.source.model,
            device=self.device,
            dtype=reference.formats.dtype,
            outputs=outputs.finding,
            requests=outputs.requests,
            parts=(*cache, *self._parts),
            unchecked=tuple(dict.fromkeys([*self.skipped, *outputs.skipped])),
            notes=(*shared_by_failures(outputs.requests), *self._notes),
            reach=_reach(self.answers, outputs, reference.formats),
        )


def _worded(error: Exception) -> str:
    return "memory ran out" if is_out_of_memory(error) else first_line(attributed(error))


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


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
    if forced.num_unjudged:
        why = "their inputs are not finite"
        yield Skipped(Reason.NOT_FINITE, f"{forced.num_unjudged:,} rows", why)
    parted = [each.parted_at for each in forced.activations.values() if each.parted_at]
    if parted:
        why = "the ranks hold different values from there on"
        yield Skipped(Reason.RANKS_DIVERGED, f"rows after {parted[0].module}", why)


def _reach(answers: Sequence[Answer], outputs: JudgedOutputs, formats: Formats) -> Reach | None:
    """Return how far the requests went whose logprobs were judged."""
    names = {x.name for x in outputs.requests if x.positions or x.verdict == Verdict.BUG}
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
