"""Finds what a trace has lost.

`Audit` holds the records against the counters, files and ranks. The functions after it find what
a start set out to check and did not, and `RequestAudit` does so for one request.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.registry import OPS
from vllm_toy.results.request_ids import RequestFilter, prompt_id
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.parts import PARTS, ROW_SKIP_REASONS, ListedPart, Pass, RowSkip, SampledStep
from vllm_toy.trace.reader import Trace
from vllm_toy.trace.run import WorkerRun, launches
from vllm_toy.trace.schema import FAILURES, REFUSALS, STATUS, Plan, Record, Status, add_plan

_CASE_SUFFIX = "-case.safetensors"
_NAMED_RANKS = 8
_MODEL = "the whole model"


class ListedPass(NamedTuple):
    made: Pass
    parts: tuple[ListedPart, ...]  # One for each of its ratios, or none if their list is lost.


class Audit:
    """Counts what is read from a trace. Read every run through it, and then ask for `gaps`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._runs: dict[Path, _RunAudit] = {}

    def _of(self, run: WorkerRun) -> "_RunAudit":
        if run.path not in self._runs:
            self._runs[run.path] = _RunAudit(run)
        return self._runs[run.path]

    def records(self, run: WorkerRun) -> Iterator[Record]:
        of_run = self._of(run)
        for record in run.records(of_run.note_unfinished_line):
            of_run.add(record)
            yield record

    def passes(self, run: WorkerRun) -> Iterator[ListedPass]:
        of_run = self._of(run)
        parts: tuple[ListedPart, ...] = ()
        for made in run.passes(of_run.note_unfinished_line):
            if len(parts) != len(made.ratios):  # The list is written before its first pass.
                part_list = run.part_list()
                parts = part_list.parts if part_list else ()
            listed = ListedPass(made, parts if len(parts) == len(made.ratios) else ())
            of_run.add_pass(listed)
            yield listed

    def sampled_steps(self, run: WorkerRun) -> Iterator[SampledStep]:
        of_run = self._of(run)
        for step in run.sampled_steps(of_run.note_unfinished_line):
            of_run.sampler_tokens += sum(step.tokens.values())
            yield step

    @property
    def gaps(self) -> list[Skipped]:
        in_runs = [gap for of_run in self._runs.values() for gap in of_run.gaps()]
        folders = [Skipped.missing(*folder) for folder in self._trace.unread]
        return [*folders, *_missing_ranks(self._trace), *in_runs]


def _has_checks(run: WorkerRun) -> bool:
    return any(next(lines, None) for lines in (run.records(), run.passes()))


def _missing_ranks(trace: Trace) -> Iterator[Skipped]:
    was_chosen = [run.path for run in trace.runs] == [trace.path]
    for launch in launches(trace.runs):
        size = launch.world_size
        present = launch.ranks
        absent = (str(rank) for rank in range(size) if rank not in present)
        named = ", ".join(itertools.islice(absent, _NAMED_RANKS))
        if named:
            description = (
                f"{size - len(present)} of the {size} ranks that ran with {launch.name} "
                f"(rank {named})"
            )
            # A launch that failed to start may have left some of its ranks.
            has_served = any(_has_checks(run) for run in launch.runs)
            yield Skipped.missing(description, may_hide_a_failure=has_served and not was_chosen)


class _RunAudit:
    """Holds one run's records against its files and counters.

    A worker writes files, then their record, then its counters. We read them the other way.
    """

    def __init__(self, run: WorkerRun) -> None:
        self._run = run
        self._verdicts: Counter[Verdict] = Counter()
        self._files = run.tensor_files()
        self._unclaimed = set(self._files)
        self._absent_files = 0
        self._is_cut_short = False
        self._tokens = 0
        self._part_failures = 0
        self._passes_without_list = 0
        self.sampler_tokens = 0

    def note_unfinished_line(self) -> None:
        self._is_cut_short = True

    def add(self, record: Record) -> None:
        self._verdicts[record.finding.verdict] += 1
        for name in (record.case, record.tensors, record.parity):
            self._claim(name)

    def add_pass(self, listed: ListedPass) -> None:
        made = listed.made
        self._tokens += len(made.tokens)
        self._part_failures += len(made.failures)
        self._passes_without_list += len(listed.parts) != len(made.ratios)
        self._claim(made.parity)

    def _claim(self, name: str | None) -> None:
        if name in self._files:
            self._unclaimed.discard(name)
        elif name is not None:
            self._absent_files += not self._run.file(name).exists()

    def _gaps_in_passes(self) -> Iterator[Skipped]:
        """Find missing passes. Counters that lag are behind the passes, and so show no gap."""
        path = self._run.path
        status = self._run.status
        if self._passes_without_list:
            count = self._passes_without_list
            yield Skipped.missing(
                f"the list of parts in {path / PARTS} that fits {count:,} of its passes"
            )
        if status.part_unrecorded:
            return
        failures = sum(status.part_verdicts.get(verdict, 0) for verdict in FAILURES)
        if status.part_tokens > self._tokens:
            lost = status.part_tokens - self._tokens
            yield Skipped.missing(
                f"the passes of {lost:,} of the {status.part_tokens:,} tokens in {path}"
            )
        elif failures > self._part_failures:
            yield Skipped.missing(
                f"{failures - self._part_failures:,} failures of parts that {path} counted"
            )

    def gaps(self) -> Iterator[Skipped]:
        path = self._run.path
        status = self._run.status
        failures = sum(max(0, status.verdicts.get(v, 0) - self._verdicts[v]) for v in FAILURES)
        counted = sum(status.verdicts.values())
        lost = max(counted - self._verdicts.total(), failures) - status.unrecorded
        if lost > 0:
            yield Skipped.missing(f"{lost:,} of the {counted:,} records that {path} counted")
        yield from self._gaps_in_passes()
        if status.sampler_tokens > self.sampler_tokens and not status.sampler_unrecorded:
            lost = status.sampler_tokens - self.sampler_tokens
            yield Skipped.missing(f"the sampler's checks of {lost:,} tokens that {path} counted")
        if self._is_cut_short:
            yield Skipped.missing(f"the end of the last record of {path}")
        if self._run.has_lost_its_status:
            description = f"{path / STATUS}, which its worker could not write, or which was deleted"
            yield Skipped.missing(description, may_hide_a_failure=True)
        elif (self._verdicts or self._tokens) and not (path / STATUS).exists():
            yield Skipped.missing(
                f"{path / STATUS}, so errors and lost records there cannot be counted"
            )
        if self._absent_files:
            yield Skipped.missing(
                f"{self._absent_files:,} of the files that the records of {path} name"
            )

        cases = sum(name.endswith(_CASE_SUFFIX) for name in self._unclaimed)
        if cases > failures:  # Only a failure is saved as a case.
            description = f"the records of {cases:,} failures whose cases are in {path}"
            yield Skipped.missing(description, may_hide_a_failure=True)
        elif self._unclaimed and not status.unrecorded + status.part_unrecorded:
            yield Skipped.missing(f"the records of {len(self._unclaimed):,} files in {path}")


def of_ranks(runs: Sequence[WorkerRun], ranks_with_checks: Collection[int]) -> Iterator[Skipped]:
    """Find workers and ranks without a check. The other ranks' checks say nothing of them."""
    for run in runs:  # Data-parallel replicas have the same rank numbers.
        if run.manifest.is_starting:
            yield Skipped(Reason.WORKER_NOT_STARTED, run.path.name)
        elif run.status.errors and not (run.status.verdicts or run.status.part_verdicts):
            yield Skipped(Reason.WORKER_FAILED, run.path.name)
    expected = {run.manifest.rank for run in runs if _should_have_checks(run)}
    idle = sorted(expected.difference(ranks_with_checks))
    if idle and ranks_with_checks:
        yield Skipped(Reason.IDLE_RANKS, ", ".join(map(str, idle)))


def _should_have_checks(run: WorkerRun) -> bool:
    return any(x.kind == "decoder" and not x.unchecked for x in run.manifest.layers)


def of_references(runs: Sequence[WorkerRun]) -> Iterator[Skipped]:
    """Find the checks of the whole model that started, and then ended for good."""
    for run in runs:
        part_list = run.part_list()
        if part_list and part_list.method and part_list.unchecked:
            yield Skipped(Reason.REFERENCE_ENDED, _MODEL, part_list.unchecked)
        elif run.status.references_lost:
            yield Skipped(Reason.REFERENCE_LOST, _MODEL)


def _has_reference(run: WorkerRun) -> bool:
    part_list = run.part_list()
    return bool(run.status.references_wanted or (part_list and part_list.method))


def of_idle_replicas(runs: Sequence[WorkerRun]) -> Iterator[Skipped]:
    """Find replicas whose reference judged nothing, among `runs` that have records."""
    for run in runs:
        ratios = (ratio for made in run.passes() for ratio in made.ratios)
        if not run.status.part_verdicts and all(ratio is None for ratio in ratios):
            yield from (
                Skipped(Reason.IDLE_REPLICA, run.path.name, loss.sentence)
                for loss in of_an_idle_reference([run])
            )


def of_an_idle_reference(runs: Sequence[WorkerRun]) -> Iterator[Skipped]:
    """Report a reference that started, in runs in which no part has a check."""
    status = Status.total(run.status for run in runs)
    if any(map(_has_reference, runs)):
        commonest = Counter(status.part_skipped).most_common(1)
        why = "".join(
            f": tokens were left out, because {ROW_SKIP_REASONS.get(x, x)}" for x, _ in commonest
        )
        yield Skipped(Reason.REFERENCE_IDLE, _MODEL, why)


def lost_to_a_cache(plan: Plan) -> Skipped | None:
    """Say what of a prompt came from a cache, if anything, and how to send it so that none does."""
    cached = []
    if plan.first_position:
        cached.append(f"{plan.first_position:,} of {plan.prompt_tokens:,} prompt tokens")
    if plan.images_encoded < plan.images:
        cached.append(f"{plan.images - plan.images_encoded:,} of {plan.images:,} images")
    if not cached:
        return None
    # Each request gets another value, since one that was used before would hit the cache again.
    new = hashlib.sha256(prompt_id(plan.request).encode(errors="replace")).hexdigest()[:16]
    fields = f'"cache_salt": "{new}" and "vllm_xargs": {{"vllm_toy_check": 1}}'
    recipe = f"Send the prompt again by itself, under a new request id, with {fields} in the body."
    # By now the caches hold all of it, so both fields are needed, whichever cache it hit.
    if plan.images:
        recipe += (
            f' Beside each "image_url" or "video_url", add a "uuid": "{new}-1" for the first, '
            "and count on."
        )
    return Skipped(Reason.FROM_CACHE, " and ".join(cached), recipe)


@dataclass
class RequestAudit:
    """Holds one request's checks against its plans."""

    ids: RequestFilter
    plans: dict[Path, dict[str, Plan]] = field(default_factory=dict)  # By run and engine's id.
    is_pending: bool = False
    _checks: Counter[tuple[str, str | None, str]] = field(default_factory=Counter)

    def add(self, record: Record) -> None:
        if OPS[record.stage].is_layer_output:
            for request in record.speaks_for:
                self._checks[record.run, request, record.layer] += 1

    def read_plans(self, run: WorkerRun) -> None:
        """Read a run's plans. Call it after the records and passes, which are written later."""
        for plan in run.plans():
            if plan.request in self.ids:
                add_plan(self.plans.setdefault(run.path, {}), plan.request, plan)
        self.is_pending |= any(name in self.ids for name in run.status.pending_requests)

    @property
    def _all_plans(self) -> list[Plan]:
        return [plan for of_run in self.plans.values() for plan in of_run.values()]

    @property
    def has_images(self) -> bool:
        return any(plan.images for plan in self._all_plans)

    @property
    def why_left_out(self) -> str | None:
        """Why the whole model can judge none of its tokens."""
        reasons = [plan.left_out for plan in self._all_plans if plan.left_out]
        if not reasons or any(plan.part_tokens for plan in self._all_plans):
            return None
        return ROW_SKIP_REASONS.get(reasons[0], reasons[0])

    def without_parts(self, runs: Sequence[WorkerRun]) -> Iterator[Skipped]:
        """Find the loss if no part judged the request. What was never supported is no loss."""
        ended = list(of_references(runs))
        yield from ended
        is_planned = any(plan.part_tokens or plan.left_out for plan in self._all_plans)
        if not ended and not is_planned and any(map(_has_reference, runs)):
            yield Skipped(Reason.TOKENS_MISSING, "none of its tokens")

    def losses(self, runs: Sequence[WorkerRun], part_tokens: int) -> Iterator[Skipped]:
        """Find what the request lost. `part_tokens` of it were judged through the whole model."""
        for refusal in {plan.refusal for plan in self._all_plans if plan.refusal}:
            why = REFUSALS.get(refusal, refusal)
            yield Skipped(Reason.FULL_CHECK_REFUSED, "the request", why)
        for run in runs:
            yield from filter(None, map(lost_to_a_cache, self._by_prompt(run).values()))
        if self.is_pending:
            yield Skipped(Reason.CHECKS_WAITING, "some of its checks")
        missing = sum(self._missing_checks(run) for run in runs)
        if missing:
            yield Skipped(Reason.CHECKS_MISSING, "its attention", count=missing)
        planned = sum(plan.part_tokens for plan in self._all_plans)
        if part_tokens < planned:
            yield Skipped(
                Reason.TOKENS_MISSING, f"only {part_tokens:,} of {planned:,} planned tokens"
            )
        if any(plan.left_out == RowSkip.LORA for plan in self._all_plans):
            yield Skipped(Reason.TOKENS_LEFT_OUT, "its tokens", ROW_SKIP_REASONS[RowSkip.LORA])

    def _by_prompt(self, run: WorkerRun) -> dict[str, Plan]:
        """Add up the plans of each prompt's samples, which share its computation."""
        prompts: dict[str, Plan] = {}
        for name, plan in self.plans.get(run.path, {}).items():
            add_plan(prompts, prompt_id(name), plan)
        return prompts

    def _missing_checks(self, run: WorkerRun) -> int:
        missing = 0
        for name, plan in self.plans.get(run.path, {}).items():
            planned = {"decoder": plan.steps, "vision": min(1, plan.images_encoded)}
            owed_in_tower = plan.vision_checks
            for layer in run.manifest.layers:
                if not layer.unchecked:
                    made = self._checks[str(run.path), name, layer.name]
                    at_least = planned.get(layer.kind, 0)
                    missing += max(0, at_least - made)
                    if layer.kind != "decoder":
                        owed_in_tower -= max(made, at_least)
            missing += max(0, owed_in_tower)
        return missing
