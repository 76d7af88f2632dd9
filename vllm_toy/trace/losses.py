"""What a start set out to check and then lost. Each loss is a sentence, and bars a pass."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_toy.oracle.registry import OPS
from vllm_toy.trace.parts import ROW_SKIP_REASONS
from vllm_toy.trace.plans import Plan, add_plan
from vllm_toy.trace.request_ids import RequestFilter, prompt_id
from vllm_toy.trace.run import Run
from vllm_toy.trace.schema import REFUSALS, Record, Status

_HOW_TO_MISS_CACHES = "Send it with a cache_salt of its own, and give each image a new uuid."


def of_ranks(runs: Sequence[Run], ranks_with_checks: Collection[int]) -> Iterator[str]:
    """The other ranks' checks say nothing of a rank that has none."""
    expected = {run.manifest.rank for run in runs if _should_have_checks(run)}
    idle = sorted(expected.difference(ranks_with_checks))
    if idle and ranks_with_checks:
        yield f"These ranks have no check: {', '.join(map(str, idle))}."


def _should_have_checks(run: Run) -> bool:
    layers = run.manifest.layers
    return run.manifest.is_starting or any(x.kind == "decoder" and not x.unchecked for x in layers)


def of_references(runs: Sequence[Run]) -> Iterator[str]:
    """The checks of the whole model that started, and then ended for good."""
    for run in runs:
        part_list = run.part_list()
        if part_list and part_list.method and part_list.unchecked:
            yield f"The check of the whole model ended, because {part_list.unchecked}."
        elif run.status.references_lost:
            yield "The check of the whole model ended; the server's log says why."


def of_an_idle_reference(runs: Sequence[Run]) -> Iterator[str]:
    """For runs in which no part has a check."""
    lists = [run.part_list() for run in runs]
    status = Status.total(run.status for run in runs)
    if status.references_wanted or any(each and each.method for each in lists):
        commonest = Counter(status.part_skipped).most_common(1)
        why = "".join(
            f": tokens were left out, because {ROW_SKIP_REASONS.get(x, x)}" for x, _ in commonest
        )
        yield f"The check of the whole model started, and has judged nothing{why}."


@dataclass
class RequestAudit:
    """Holds one request's checks against its plans."""

    ids: RequestFilter
    plans: dict[Path, dict[str, Plan]] = field(default_factory=dict)  # By run and engine's id.
    is_pending: bool = False
    _checks: Counter[tuple[str, str | None, str]] = field(default_factory=Counter)

    def add(self, record: Record) -> None:
        if OPS[record.stage].is_layer_output:
            self._checks[record.run, record.request, record.layer] += 1

    def read_plans(self, run: Run) -> None:
        """Call after its records and passes were read, since a plan is written before those."""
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

    def losses(self, runs: Sequence[Run], part_tokens: int) -> Iterator[str]:
        """`part_tokens` of the request were judged through the whole model."""
        for refusal in {plan.refusal for plan in self._all_plans if plan.refusal}:
            why = REFUSALS.get(refusal, refusal)
            yield f"It asked for a full check and was refused, because {why}."
        for run in runs:
            yield from self._cached(run)
        if self.is_pending:
            yield "Some of its checks are still waiting, or were dropped when the engine stopped."
        missing = sum(self._missing_checks(run) for run in runs)
        if missing:
            yield f"Planned checks of its attention that are not on record: {missing:,}."
        planned = sum(plan.part_tokens for plan in self._all_plans)
        if part_tokens < planned:
            yield f"The whole model has judged only {part_tokens:,} of {planned:,} planned tokens."

    def _by_prompt(self, run: Run) -> dict[str, Plan]:
        """The samples of a prompt share its computation."""
        prompts: dict[str, Plan] = {}
        for name, plan in self.plans.get(run.path, {}).items():
            add_plan(prompts, prompt_id(name), plan)
        return prompts

    def _cached(self, run: Run) -> Iterator[str]:
        for plan in self._by_prompt(run).values():
            cached = []
            if plan.first_position:
                cached.append(f"{plan.first_position:,} of {plan.prompt_tokens:,} prompt tokens")
            if plan.images_encoded < plan.images:
                cached.append(f"{plan.images - plan.images_encoded:,} of {plan.images:,} images")
            if cached:
                yield (
                    f"{' and '.join(cached)} came from a cache, and so were not checked. "
                    f"{_HOW_TO_MISS_CACHES}"
                )

    def _missing_checks(self, run: Run) -> int:
        missing = 0
        for name, plan in self.plans.get(run.path, {}).items():
            planned = {"decoder": plan.steps, "vision": min(1, plan.images_encoded)}
            for layer in run.manifest.layers:
                if not layer.unchecked:
                    made = self._checks[str(run.path), name, layer.name]
                    missing += max(0, planned.get(layer.kind, 0) - made)
        return missing
