"""From an engine's answers, and its tapes if there are any, to a `Verification`."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.parts import layout
from vllm_toy.oracle.parts.checkpoint import Checkpoint, NoReference
from vllm_toy.oracle.parts.layout import LOGITS, Kind, PartId
from vllm_toy.oracle.parts.reference import Reference
from vllm_toy.oracle.parts.run import Run
from vllm_toy.oracle.parts.source import Formats, Source
from vllm_toy.oracle.parts.subject import Subject
from vllm_toy.trace.tape import Tape
from vllm_toy.verify import boundaries
from vllm_toy.verify.conclusion import concluded, nothing_checked
from vllm_toy.verify.exchange import Answer, Progress
from vllm_toy.verify.guide import origins_of
from vllm_toy.verify.narrowing import shared_by_failures
from vllm_toy.verify.outputs import FreePass, JudgedOutputs, beside_parts
from vllm_toy.verify.parts import GuidedPass, PartJudge, Recorded
from vllm_toy.verify.reach import reach_of
from vllm_toy.verify.result import THE_PARTS, Gap, Part, Verification
from vllm_toy.verify.subjects import subject_of


def judge_answers(
    source: Source,
    formats: Formats,
    device: str,
    answers: Sequence[Answer],
    progress: Progress | None = None,
) -> Verification:
    """The outputs alone, which needs no vLLM."""
    try:
        reference = Reference(Checkpoint(source), formats)
        judging = Judging(reference, device, answers, progress)
        return judging.outputs_only("only the logprobs can be seen from outside")
    except NoReference as error:
        return nothing_checked(source.model, device, formats.dtype, str(error))


@dataclass
class Judging:
    reference: Reference
    device: str
    answers: Sequence[Answer]
    progress: Progress | None = None
    gaps: list[Gap] = field(default_factory=list)

    def outputs_only(self, why_no_parts: str) -> Verification:
        """For a run that never set out to check the parts."""
        outputs = self._judge_outputs()
        return self._verification(outputs, self._unchecked_parts(why_no_parts, bars_a_pass=False))

    def parts_lost(self, why: str) -> Verification:
        """For a run that set out to check the parts and cannot. It does not pass."""
        return self._verification(self._judge_outputs(), self._unchecked_parts(why))

    def _judge_outputs(self) -> JudgedOutputs:
        free = FreePass(self.reference, self._subjects())
        self._run("Running the reference", list(free.runs()))
        return free.judge(self.answers)

    def with_parts(
        self, tapes: Sequence[Tape], save: Path | None, problem: str | None = None
    ) -> Verification:
        """`problem` says why the recording failed, if it did. What it holds is still judged."""
        if not tapes or len(tapes) < tapes[0].index.world_size:
            return self.parts_lost(problem or "a rank left no recording")
        if problem is not None:
            self.gaps.append(Gap("the rest of the recording", problem, bars_a_pass=True))
        subjects = self._subjects()
        requests = list(self._recorded(subjects, tapes))
        free = FreePass(self.reference, subjects)
        guided = GuidedPass(self.reference, tapes, requests)
        self._run("Running the reference", [*free.runs(), *guided.runs()])
        outputs = free.judge(self.answers)
        guided = self._with_right_boundaries(guided, tapes, requests)

        entries = guided.ledger.entries
        if not entries:
            return self._verification(outputs, self._unchecked_parts("no request was recorded"))
        if outputs.finding.verdict == Verdict.ROUNDING and boundaries.are_mostly_far_off(entries):
            why = "the engine's layers hold other values than transformers', to the same effect"
            return self._verification(outputs, self._unchecked_parts(why))
        parts = self._judge_parts(guided, save)
        return self._verification(beside_parts(outputs, parts), parts)

    def _run(self, title: str, runs: Sequence[Run]) -> None:
        progress = None if self.progress is None else functools.partial(self.progress, title)
        self.reference.run(runs, progress)

    def _subjects(self) -> list[Subject]:
        subjects = []
        for number, answer in enumerate(self.answers):
            try:
                subjects.append(subject_of(number, answer, self.reference.checkpoint))
            except NoReference as error:
                self.gaps.append(Gap(answer.request.name, str(error), bars_a_pass=True))
        if not subjects:
            raise NoReference(self.gaps[-1].why if self.gaps else "there is no request to judge")
        return subjects

    def _recorded(self, subjects: Sequence[Subject], tapes: Sequence[Tape]) -> Iterator[Recorded]:
        for subject in subjects:
            answer = self.answers[subject.number]
            origins = origins_of(answer, self.answers, tapes[0].index)
            if origins is None:
                why = "some of its tokens went through no layer that was tapped"
                self.gaps.append(Gap(f"the parts on {answer.request.name}", why, bars_a_pass=True))
            else:
                yield Recorded(subject, origins)

    def _with_right_boundaries(
        self, guided: GuidedPass, tapes: Sequence[Tape], requests: Sequence[Recorded]
    ) -> GuidedPass:
        rounding = self.reference.roundings.of_ops
        doubtful = boundaries.doubtful_layers(guided.ledger.entries, rounding)
        if not doubtful:
            return guided
        again = GuidedPass(self.reference, tapes, requests, whole=doubtful)
        self._run("Comparing whole layers", list(again.runs()))
        fits_better = boundaries.any_is_right(again.ledger.entries, doubtful, rounding)
        return again if fits_better else guided

    def _judge_parts(self, guided: GuidedPass, save: Path | None) -> list[Part]:
        judge = PartJudge(guided, [answer.request.name for answer in self.answers], save)
        entries = guided.ledger.entries
        parts = []
        for done, entry in enumerate(entries, start=1):
            parts.append(judge.judge(entry))
            if self.progress is not None:
                self.progress("Judging the parts", done, len(entries))
        self.gaps += _left_out(guided, parts, judge.num_excused)
        return parts

    def _unchecked_parts(self, why: str, bars_a_pass: bool = True) -> list[Part]:
        self.gaps.append(Gap(THE_PARTS, why, bars_a_pass))
        finding = Finding(Verdict.UNCHECKED, evidence=(f"Not checked: {why}.",))
        return [Part(x.name, x.kind, finding, x.layer) for x in _listed_parts(self.reference)]

    def _verification(self, outputs: JudgedOutputs, parts: Sequence[Part]) -> Verification:
        reference = self.reference
        if reference.checkpoint.has_tower and not any(x.request.images for x in self.answers):
            self.gaps.append(Gap("the vision tower", "no request had an image"))
        found = Verification(
            model=reference.checkpoint.source.model,
            device=self.device,
            dtype=reference.formats.dtype,
            verdict=Verdict.UNCHECKED,
            outputs=outputs.finding,
            requests=outputs.requests,
            parts=tuple(parts),
            unchecked=(*self.gaps, *outputs.gaps),
            notes=shared_by_failures(outputs.requests),
            reach=reach_of(self.answers, outputs, reference.formats),
        )
        return concluded(found)


def _listed_parts(reference: Reference) -> Iterator[PartId]:
    for path, layer in reference.layers.items():
        for name, part in layout.parts_of(layer, path).items():
            yield PartId(name, layout.kind_of(part), path)
    yield LOGITS


def _left_out(guided: GuidedPass, parts: Sequence[Part], num_excused: int) -> Iterator[Gap]:
    whole = [part.name for part in parts if part.kind == Kind.LAYER]
    whole += [part.name for part in parts if part.name in guided.reference.stacks]
    if whole:
        names = whole[0] if len(whole) == 1 else f"{whole[0]} and {len(whole) - 1} more"
        why = "the engine's modules do not line up with transformers', so they are judged together"
        yield Gap(f"the single parts of {names}", why)
    if num_excused:
        yield Gap(f"{num_excused:,} rows", "within rounding, the router may choose other experts")
    if guided.ledger.num_unjudged:
        yield Gap(f"{guided.ledger.num_unjudged:,} rows", "their inputs are not finite")
    parted = [guide.parted_at for guide in guided.guides.values() if guide.parted_at]
    if parted:
        yield Gap(f"rows after {parted[0].module}", "the ranks hold different values from there on")
