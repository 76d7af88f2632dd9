"""What a start set out to check and then lost. Each loss is a sentence, and bars a pass."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_toy.oracle.registry import OPS
from vllm_toy.trace.parts import ROW_SKIP_REASONS, RowSkip
from vllm_toy.trace.plans import Plan, add_plan
from vllm_toy.results.request_ids import RequestFilter, prompt_id
from vllm_toy.trace.run import Run
from vllm_toy.trace.schema import REFUSALS, Record, Status

_HOW_TO_MISS_CACHES = "Send it with a cache_salt of its own, and give each image a new uuid."


def of_ranks(runs: Sequence[Run], ranks_with_checks: Collection[int]) -> Iterator[str]:
    """The other ranks' checks say nothing of a rank that has none."""
    for run in runs:  # Data-parallel replicas have the same rank numbers.
        if run.manifest.is_starting:
            yield f"Shadow mode has not started in the worker of {run.path.name}."
        elif run.status.errors and not (run.status.verdicts or run.status.part_verdicts):
            yield f"The worker of {run.path.name} has errors and no check."
    expected = {run.manifest.rank for run in runs if _should_have_checks(run)}
    idle = sorted(expected.difference(ranks_with_checks))
    if idle and ranks_with_checks:
        yield f"These ranks have no check: {', '.join(map(str, idle))}."


def _should_have_checks(run: Run) -> bool:
    return any(x.kind == "decoder" and not x.unchecked for x in run.manifest.layers)


def of_references(runs: Sequence[Run]) -> Iterator[str]:
    """The checks of the whole model that started, and then ended for good."""
    for run in runs:
        part_list = run.part_list()
        if part_list and part_list.method and part_list.unchecked:
            yield f"The check of the whole model ended, because {part_list.unchecked}."
        elif run.status.references_lost:
            yield "The check of the whole model ended; the server's log says why."


def _has_reference(run: Run) -> bool:
    part_list = run.part_list()
    return bool(run.status.references_wanted or (part_list and part_list.method))


def of_idle_replicas(runs: Sequence[Run]) -> Iterator[str]:
    """One replica's reference says nothing of another's. `runs` are those that have records."""
    for run in runs:
        ratios = (ratio for made in run.passes() for ratio in made.ratios)
        if not run.status.part_verdicts and all(ratio is None for ratio in ratios):
            yield from (f"In {run.path.name}: {loss}" for loss in of_an_idle_reference([run]))


def of_an_idle_reference(runs: Sequence[Run]) -> Iterator[str]:
    """For runs in which no part has a check."""
    status = Status.total(run.status for run in runs)
    if any(map(_has_reference, runs)):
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
            for request in record.speaks_for:
                self._checks[record.run, request, record.layer] += 1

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

    @property
    def why_left_out(self) -> str | None:
        """Why the whole model can judge none of its tokens."""
        reasons = [plan.left_out for plan in self._all_plans if plan.left_out]
        if not reasons or any(plan.part_tokens for plan in self._all_plans):
            return None
        return ROW_SKIP_REASONS.get(reasons[0], reasons[0])

    def without_parts(self, runs: Sequence[Run]) -> Iterator[str]:
        """For a request that no part has judged. What was never supported is only listed."""
        ended = list(of_references(runs))
        yield from ended
        is_planned = any(plan.part_tokens or plan.left_out for plan in self._all_plans)
        if not ended and not is_planned and any(map(_has_reference, runs)):
            yield "The whole model has judged none of its tokens."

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
        if any(plan.left_out == RowSkip.LORA for plan in self._all_plans):
            yield f"The whole model left its tokens out, because {ROW_SKIP_REASONS[RowSkip.LORA]}."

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
            owed_in_tower = plan.vision_checks
            for layer in run.manifest.layers:
                if not layer.unchecked:
                    made = self._checks[str(run.path), name, layer.name]
                    at_least = planned.get(layer.kind, 0)
                    missing += max(0, at_least - made)
                    if layer.kind == "vision":
                        owed_in_tower -= max(made, at_least)
            missing += max(0, owed_in_tower)
        return missing
