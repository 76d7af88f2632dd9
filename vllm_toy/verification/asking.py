"""Sends the workload to a running engine and records what it does. Nothing is judged here."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_toy.errors import EngineLost, UnsupportedError
from vllm_toy.integration import verify_calls as calls
from vllm_toy.integration.checkpoint import (
    can_compare_with_itself,
    checkpoint_without_model,
    formats_of,
    source_of,
    why_no_reference,
)
from vllm_toy.integration.checkpoint_watch import CHECKPOINT_CHANGE, checkpoint_digests
from vllm_toy.integration.coverage import features_on, quantised_cache
from vllm_toy.integration.frontends import Frontend
from vllm_toy.integration.graphs import calls_every_module
from vllm_toy.integration.verify_calls import WorkerDescription
from vllm_toy.plugin import excluded_by_allowlist
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.fingerprint import fingerprint
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.source import Formats, NoReference
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.engine_runs import EngineRun, StoredCheckpoint
from vllm_toy.verification.collector import Collector, why_no_recording
from vllm_toy.verification.engine_client import EngineClient, limits_of
from vllm_toy.verification.exchange import (
    MIN_LOGPROBS,
    Limits,
    Progress,
    Replies,
    Watchdog,
    ask_all,
)
from vllm_toy.verification.forecast import require_room, size_of
from vllm_toy.verification.sampled import WHOLE_UP_TO
from vllm_toy.verification.stored import stored_answer, stored_gap
from vllm_toy.verification.traits import Trait
from vllm_toy.verification.workload.builder import WorkloadBuilder, not_taken
from vllm_toy.verification.workload.plan import Workload, build_workload
from vllm_toy.verification.workload.twins import with_longer_answers, with_twins
from vllm_toy.verification.workload.users import Prompt, as_list

if TYPE_CHECKING:
    from PIL.Image import Image

_SECONDS_FOR_A_LOST_ENGINE = 1.0
_Build = Callable[[Checkpoint, Limits], Workload]


def require_the_plugin() -> None:
    if excluded_by_allowlist():
        raise UnsupportedError("VLLM_PLUGINS keeps vllm_toy out of the engine's workers")


class _Plan(NamedTuple):
    """What one engine is to be asked, with a reference or without."""

    client: EngineClient
    builder: WorkloadBuilder
    workload: Workload
    formats: Formats
    whole_up_to: int | None  # As `Collector` takes it.


@dataclass
class EngineAsker:
    """Asks one running engine."""

    frontend: Frontend
    watchdog: Watchdog
    progress: Progress | None = None
    check_parts: bool = True
    # The reference's device, if it has to fit beside this engine. Then that is checked first.
    judged_on: str | None = None
    why_no_reference: str | None = None  # If the engine is only to be compared with itself.
    replies: Replies = field(default_factory=Replies, init=False)

    def ask(
        self,
        folder: Path,
        prompts: Prompt | Iterable[Prompt] | None,
        images: Sequence["Image"],
        also_built_in: bool,
        context: int | None,
        quick: bool,
    ) -> EngineRun:
        """Plan the requests and send them, while the workers record into `folder`."""
        self._require_a_usable_engine()
        config = self.frontend.config
        model = config.model_config
        description = self._description()
        run = EngineRun(model.model, description.device, str(model.dtype).removeprefix("torch."))
        why_hidden = why_no_recording(config) if self.check_parts else "they were not asked for"
        limits = limits_of(self.frontend, description)
        listed = None if prompts is None else as_list(prompts)  # They may be planned twice.

        def build(checkpoint: Checkpoint, limits: Limits) -> Workload:
            return build_workload(checkpoint, limits, listed, images, also_built_in, context, quick)

        try:
            try:
                plan = self._plan(description, limits, build, None if why_hidden else folder)
            except NoReference as error:
                why_hidden = str(error)
                run = replace(run, why_no_reference=why_hidden)
                plan = self._plan_without_reference(error, limits, build, run.dtype)
            client, builder, workload = plan.client, plan.builder, plan.workload
            checkpoint = builder.checkpoint
            stored = StoredCheckpoint(checkpoint.source, plan.formats, fingerprint(checkpoint))
            collector = Collector(self._call, folder, plan.whole_up_to)
            self._ask(client, workload, collector)
            if run.why_no_reference is not None:
                self.replies = with_twins(
                    self.replies, client, builder, self.watchdog, self.progress
                )
            if (why := self._checkpoint_change()) is not None:
                raise NoReference(why)
        except NoReference as error:
            why = self._checkpoint_change() or str(error)
            gaps = self.replies.gaps
            return replace(run, gaps=tuple(map(stored_gap, gaps)), why_no_reference=why)
        not_asked = (
            [*workload.left_out, *self._left_out(client, checkpoint)]
            if self.replies.answers
            else []
        )
        return replace(
            run,
            checkpoint=stored,
            answers=tuple(map(stored_answer, self.replies.answers)),
            gaps=tuple(map(stored_gap, [*self.replies.gaps, *not_asked])),
            why_parts_hidden=why_hidden,
            why_parts_incomplete=None if why_hidden else collector.problem,
        )

    def _plan(
        self, description: WorkerDescription, limits: Limits, build: _Build, folder: Path | None
    ) -> _Plan:
        """Plan for a reference, or raise `NoReference`. With no `folder`, no part is recorded."""
        reference = self._reference(description)
        has_path = all(self._call(calls.HAS_PATH))  # A pipeline's stage knows only its layers.
        size = size_of(reference, has_path)
        whole_up_to = None if folder is None else size.whole_up_to
        limits = replace(limits, samples_long_prompts=whole_up_to == WHOLE_UP_TO)
        client = EngineClient(self.frontend, reference.embed)
        builder = WorkloadBuilder(reference.checkpoint, limits)
        workload = client.for_replicas(build(reference.checkpoint, limits), builder)
        if self.judged_on is not None:
            is_eager = calls_every_module(self.frontend.config)
            require_room(size, workload.sizes, is_eager, self.judged_on, folder)
        return _Plan(client, builder, workload, reference.formats, whole_up_to)

    def _plan_without_reference(
        self, error: NoReference, limits: Limits, build: _Build, dtype: str
    ) -> _Plan:
        """Plan to compare the engine with itself. If that cannot be, raise `error` again."""
        config = self.frontend.config
        model, load = config.model_config, config.load_config
        scheduler_cls = config.scheduler_config.scheduler_cls
        can_compare = can_compare_with_itself(model, load.load_format, scheduler_cls)
        if not can_compare or _has_too_few_logprobs(config) or self._checkpoint_change():
            raise error
        checkpoint = checkpoint_without_model(model, load.download_dir)
        builder = WorkloadBuilder(checkpoint, replace(limits, takes_embeddings=False))
        client = EngineClient(self.frontend)
        workload = client.for_replicas(build(checkpoint, builder.limits), builder)
        if limits.takes_embeddings:
            gap = not_taken(Trait.EMBEDDINGS, "only a reference can make them")
            workload = replace(workload, left_out=(*workload.left_out, gap))
        formats = Formats(dtype, quantised_cache(config.cache_config.cache_dtype))
        return _Plan(client, builder, with_longer_answers(workload, limits), formats, None)

    def _require_a_usable_engine(self) -> None:
        require_the_plugin()
        if self.frontend.has_unfinished_requests():
            raise UnsupportedError(
                "the engine has unfinished requests, whose outputs would be lost"
            )

    def _description(self) -> WorkerDescription:
        """Describe the first worker, with new weights if any has them."""
        workers = [WorkerDescription(**fields) for fields in self._call(calls.DESCRIBE)]
        return replace(workers[0], has_new_weights=any(x.has_new_weights for x in workers))

    def _reference(self, description: WorkerDescription) -> ReferenceModel:
        """Build transformers' model of the engine's checkpoint, or raise `NoReference`."""
        config = self.frontend.config
        why = (
            _why_nothing(config, description) or self._checkpoint_change() or self.why_no_reference
        )
        if why is not None:
            raise NoReference(why)
        checkpoint = Checkpoint(source_of(config.model_config, config.load_config.download_dir))
        return ReferenceModel(checkpoint, formats_of(config, description))

    def _ask(self, client: EngineClient, workload: Workload, collector: Collector) -> None:
        """Fill `replies`, while the `collector` records."""
        with self._recording(collector):
            self.replies = ask_all(
                client,
                workload,
                self.watchdog,
                self.progress,
                "Running the engine",
                after_wave=collector.collect,
            )

    @contextlib.contextmanager
    def _recording(self, collector: Collector) -> Iterator[None]:
        try:
            collector.start()
            yield
        finally:
            try:
                collector.stop()
            except EngineLost as error:
                if not self.replies.is_engine_lost:
                    self.replies.lose_engine(self.watchdog.wait, error)

    def _checkpoint_change(self) -> str | None:
        """Say how the files changed since the engine read them. A lost engine cannot say."""
        if not self.replies.is_engine_lost:
            digests = checkpoint_digests(self.frontend.config)
            try:
                return next(filter(None, self._call(CHECKPOINT_CHANGE, digests)), None)
            except EngineLost as error:
                self.replies.lose_engine(self.watchdog.wait, error)
        return None

    def _call(self, method: str, *args: object) -> list[Any]:
        # A stalled engine still gets the call, in case it recovers.
        is_lost = self.replies.is_engine_lost
        seconds = _SECONDS_FOR_A_LOST_ENGINE if is_lost else self.watchdog.allow()
        try:
            return self.frontend.call(method, *args, seconds=seconds)
        finally:
            self.watchdog.rest()

    def _left_out(self, client: EngineClient, checkpoint: Checkpoint) -> Iterator[Skipped]:
        config = self.frontend.config
        if config.lora_config is not None:
            why = "the reference has only the checkpoint's weights, so no request used one"
            yield Skipped(Reason.ADAPTERS, "LoRA adapters", why)
        answers = self.replies.answers
        if any(Trait.CACHED_PREFIX in x.request.traits and not x.num_cached for x in answers):
            yield Skipped(
                Reason.PATH_NOT_TAKEN, Trait.CACHED_PREFIX, "the engine did not use its cache"
            )
        if any(Trait.CONNECTOR in x.request.traits and not x.num_cached for x in answers):
            yield Skipped(Reason.PATH_NOT_TAKEN, Trait.CONNECTOR, "it loaded no blocks")
        if client.idle_replicas:
            yield Skipped(
                Reason.PATH_NOT_TAKEN,
                f"{client.idle_replicas} of the data-parallel ranks",
                "they got no request",
            )
        # The workload takes or lists these.
        planned = (Trait.CONNECTOR, Trait.EMBEDDINGS, *checkpoint.modalities)
        features = [x for x in features_on(config) if x.what not in planned]
        yield from (Skipped(Reason.UNSUPPORTED, *feature) for feature in features)


def _has_too_few_logprobs(vllm_config: Any) -> bool:
    return 0 <= vllm_config.model_config.max_logprobs < MIN_LOGPROBS


def _why_nothing(vllm_config: Any, description: WorkerDescription) -> str | None:
    """Why no reference can judge even this engine's outputs, if so."""
    if _has_too_few_logprobs(vllm_config):
        return "it gives fewer than five logprobs (--max-logprobs)"
    return why_no_reference(vllm_config, description.has_new_weights)
