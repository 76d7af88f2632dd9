"""`verify` and `assert_model_close`, on an engine that the caller has started."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_toy.errors import EngineLost, UnsupportedError
from vllm_toy.integration import verify_calls as calls
from vllm_toy.integration.checkpoint import formats_of, source_of, why_no_reference
from vllm_toy.integration.checkpoint_watch import CHECKPOINT_CHANGE
from vllm_toy.integration.coverage import features_on
from vllm_toy.integration.frontends import Frontend, OfflineFrontend
from vllm_toy.integration.verify_calls import WorkerDescription
from vllm_toy.plugin import excluded_by_allowlist
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.source import NoReference, own_error
from vllm_toy.results.report import ExitCode, Report, conclude, nothing_answered, nothing_checked
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.recording import Recording
from vllm_toy.verification.builder import Prompt
from vllm_toy.verification.collector import Collector, why_no_recording
from vllm_toy.verification.engine_client import EngineClient, limits_of
from vllm_toy.verification.exchange import (
    DEFAULT_TIMEOUT,
    MIN_LOGPROBS,
    Progress,
    Replies,
    Watchdog,
    ask_all,
)
from vllm_toy.verification.judging import Judging
from vllm_toy.verification.sampled import whole_up_to
from vllm_toy.verification.scratch import scratch_folder
from vllm_toy.verification.traits import Trait
from vllm_toy.verification.workload import PREEMPTION, Workload, build_workload

if TYPE_CHECKING:
    from PIL.Image import Image

_SECONDS_FOR_A_LOST_ENGINE = 1.0


def verify(
    llm: Any,
    prompts: Prompt | Iterable[Prompt] | None = None,
    *,
    images: Sequence["Image"] = (),
    also_built_in: bool = False,
    save: str | os.PathLike[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Report:
    """Say whether this `vllm.LLM` computes its checkpoint's model, and if not, which part is wrong.

    `prompts` replace the built-in workload, unless `also_built_in`. `save` is a folder for the
    cases of wrong parts. An engine that gives no token for `timeout` seconds has stalled. The
    engine is left as it was.
    """
    cases = None if save is None else Path(save)
    verifier = EngineVerifier(OfflineFrontend(llm), Watchdog(timeout), cases)
    return verifier.run(prompts, images, also_built_in)


def assert_model_close(llm: Any, prompts: Prompt | Iterable[Prompt] | None = None) -> None:
    """Raise `AssertionError` if `verify` finds a bug, or can check too little to say."""
    __tracebackhide__ = True  # Makes pytest point at the caller.
    found = verify(llm, prompts)
    if conclude(found).exit_code != ExitCode.PASSED:
        raise AssertionError(str(found))


@dataclass
class EngineVerifier:
    """Verifies one running engine."""

    frontend: Frontend
    watchdog: Watchdog
    save: Path | None = None
    progress: Progress | None = None
    check_parts: bool = True
    replies: Replies = field(default_factory=Replies, init=False)

    def run(
        self,
        prompts: Prompt | Iterable[Prompt] | None,
        images: Sequence["Image"],
        also_built_in: bool,
    ) -> Report:
        """The steps of `verify`: plan requests, ask the engine, and judge what it did."""
        self._require_a_usable_engine()
        config = self.frontend.config
        model = config.model_config
        description = WorkerDescription(**self._call(calls.DESCRIBE)[0])
        title = (model.model, description.device, str(model.dtype).removeprefix("torch."))
        client = EngineClient(self.frontend)
        why_hidden = why_no_recording(config) if self.check_parts else "they were not asked for"
        try:
            reference = self._reference(description)
            limits = limits_of(self.frontend, description)
            workload = build_workload(reference.checkpoint, limits, prompts, images, also_built_in)
            with scratch_folder() as folder:
                longest = whole_up_to(reference, description.has_path)
                collector = None if why_hidden else Collector(self._call, folder, longest)
                self._ask(client, workload, collector)
                problem = None if collector is None else collector.problem
                if self.replies.answers:
                    report = self._judge(reference, description.device, why_hidden, folder, problem)
                    not_asked = [*workload.left_out, *self._left_out(client)]
                else:
                    report = nothing_answered(*title)
                    not_asked = []
            if (why := self._checkpoint_change()) is not None:
                raise NoReference(why)
        except NoReference as error:
            why = self._checkpoint_change() or str(error)
            return nothing_checked(*title, why).with_skipped(self.replies.gaps)
        return report.with_skipped([*self.replies.gaps, *not_asked])

    def _require_a_usable_engine(self) -> None:
        if excluded_by_allowlist():
            raise UnsupportedError("VLLM_PLUGINS keeps vllm_toy out of the engine's workers")
        if self.frontend.has_unfinished_requests():
            raise UnsupportedError(
                "the engine has unfinished requests, whose outputs would be lost"
            )

    def _reference(self, description: WorkerDescription) -> ReferenceModel:
        """Build transformers' model of the engine's checkpoint, or raise `NoReference`."""
        config = self.frontend.config
        why = _why_nothing(config, description) or self._checkpoint_change()
        if why is not None:
            raise NoReference(why)
        checkpoint = Checkpoint(source_of(config.model_config, config.load_config.download_dir))
        return ReferenceModel(checkpoint, formats_of(config, description))

    def _ask(self, client: EngineClient, workload: Workload, collector: Collector | None) -> None:
        """Fill `replies`, while the `collector` records."""
        with contextlib.nullcontext() if collector is None else self._recording(collector):
            self.replies = ask_all(
                client,
                workload,
                self.watchdog,
                self.progress,
                "Running the engine",
                after_wave=None if collector is None else collector.collect,
            )

    def _judge(
        self,
        reference: ReferenceModel,
        device: str,
        why_hidden: str | None,
        folder: Path,
        problem: str | None,
    ) -> Report:
        """Judge the outputs, and the parts recorded in `folder` unless they are hidden."""
        judging = Judging(reference, device, self.replies.answers, self.progress)
        if why_hidden is not None:
            return judging.outputs_only(why_hidden)
        try:
            recordings = Recording.all_in(folder)
        except Exception as error:
            return judging.parts_lost(problem or str(own_error(error)))
        return judging.with_parts(recordings, self.save, problem)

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
            try:
                return next(filter(None, self._call(CHECKPOINT_CHANGE)), None)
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

    def _left_out(self, client: EngineClient) -> Iterator[Skipped]:
        config = self.frontend.config
        if config.lora_config is not None:
            why = "the reference has only the checkpoint's weights, so no request used one"
            yield Skipped(Reason.ADAPTERS, "LoRA adapters", why)
        answers = self.replies.answers
        if any(Trait.CACHED_PREFIX in x.request.traits and not x.num_cached for x in answers):
            yield Skipped(
                Reason.PATH_NOT_TAKEN, Trait.CACHED_PREFIX, "the engine did not use its cache"
            )
        if client.idle_replicas:
            yield Skipped(
                Reason.PATH_NOT_TAKEN,
                f"{client.idle_replicas} of the data-parallel ranks",
                "they got no request",
            )
        yield PREEMPTION
        yield from (Skipped(Reason.UNSUPPORTED, *feature) for feature in features_on(config))


def _why_nothing(vllm_config: Any, description: WorkerDescription) -> str | None:
    """Why not even this engine's outputs can be judged, if so."""
    if 0 <= vllm_config.model_config.max_logprobs < MIN_LOGPROBS:
        return "it gives fewer than five logprobs (--max-logprobs)"
    return why_no_reference(vllm_config, description.has_new_weights)
