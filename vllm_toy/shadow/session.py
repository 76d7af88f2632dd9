"""Shadow mode in one worker, from the end of warm-up to shutdown."""

import atexit
import contextlib
import copy
import time
from collections.abc import Callable, Iterator

import torch
from vllm.platforms import current_platform

from vllm_toy.integration.attention import remember_arguments
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.requests import Image, Requests
from vllm_toy.integration.runners import runner_for
from vllm_toy.integration.worker import (
    after_first_warm_up,
    after_loading,
    before_shutdown,
    expose,
    follow_steps,
)
from vllm_toy.log import logger
from vllm_toy.settings import Settings
from vllm_toy.shadow.budget import Account, TimeBudget
from vllm_toy.shadow.checker import Checker
from vllm_toy.shadow.decoder.graphs import follow_graphs, prepare_graphs
from vllm_toy.shadow.decoder.planner import Planner
from vllm_toy.shadow.survey import Survey
from vllm_toy.shadow.tap import Context
from vllm_toy.shadow.vision.planner import plan_vision
from vllm_toy.text import printable
from vllm_toy.trace.recorder import Recorder, installed_versions
from vllm_toy.trace.schema import STATUS_METHOD, Layer, Manifest, Status, plain
from vllm_toy.trace.writer import TraceWriter

# vLLM kills a worker a few seconds after asking it to stop.
_SHUTDOWN_SECONDS = 3.0
_FLUSH_SECONDS = 120.0
# A longer gap between steps is idle time, which earns no budget.
_MAX_GAP_SECONDS = 0.1


class Session:
    def __init__(self, worker: Worker, settings: Settings, text_config: object) -> None:
        assert settings.shadow is not None
        config = worker.vllm_config
        model = worker.get_model()
        device = next(model.parameters()).device
        self.requests = Requests(settings.shadow_parity)
        self._runner = runner_for(worker.model_runner, self.requests)
        self._survey = Survey.of(model, config, self._runner, text_config)

        manifest = _manifest(worker, settings, device, self._survey.layers)
        writer = TraceWriter(settings.shadow, manifest, settings.shadow_max_size)
        budget = TimeBudget(settings.shadow_budget)
        self.checker = Checker(Recorder(writer), settings, budget, device, worker.rank)
        self.planner = Planner(self._survey.decoder, budget, self.checker.skip)
        self._context = Context(budget, self.checker)
        self._is_in_step = False
        self._left_at = time.perf_counter()
        multimodal = config.model_config.multimodal_config
        self._splits_images = getattr(multimodal, "mm_encoder_tp_mode", None) == "data"

        self._install(worker)
        self._announce(writer, settings)

    def _install(self, worker: Worker) -> None:
        guard = self._context.guard
        self._survey.install(self._context)
        if self._runner is not None and self._survey.decoder:
            self._runner.follow_calls(guard)
            follow_graphs(worker, self._context)
        if self._runner is not None and self._survey.vision:
            self._runner.follow_images(guard, self._plan_vision)
        before_shutdown(worker, self._flush_briefly)
        atexit.register(self._flush_briefly)
        # Last, because no hook acts outside a step: a start that fails leaves them all idle.
        follow_steps(worker, self._serving, guard(self._plan), guard(self._settle))

    def _flush_briefly(self) -> None:
        self.checker.flush(_SHUTDOWN_SECONDS)

    def _announce(self, writer: TraceWriter, settings: Settings) -> None:
        logger.info(
            "Shadow mode checks %d vision and %d decoder layers, with a budget of %s, into %s.",
            len(self._survey.vision),
            len(self._survey.decoder),
            settings.shadow_budget,
            writer.path,
        )
        reasons = [layer.unchecked for layer in self._survey.layers if layer.unchecked]
        for reason in dict.fromkeys(reasons):
            logger.warning("Shadow mode leaves layers unchecked: %s.", reason)
        designs = [layer.design for layer in self._survey.layers if layer.design]
        for design in dict.fromkeys(designs):
            logger.info("Shadow mode allows for a back end's design: %s.", design)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        start = time.perf_counter()
        gap = min(start - self._left_at, _MAX_GAP_SECONDS)
        self._context.serving = True
        try:
            yield
        finally:
            self._context.serving = False
            self._left_at = time.perf_counter()
            self._context.budget.earn(self._left_at - start + gap)

    def _plan(self, scheduler_output: object) -> Account:
        self._settle()  # In case the last step had no `sample_tokens`.
        self._is_in_step = True
        try:
            self.requests.update(scheduler_output)
        finally:  # Histories must not outlive their requests.
            self.planner.plan(self.requests)
        for rotary_tap in self._survey.rotaries:
            rotary_tap.begin_step(self.requests.segments.values())
        if self._runner is None:
            self._plan_vision(self.requests.images)
        else:
            self._runner.begin_step(scheduler_output)
        return "history"

    def _plan_vision(self, images: list[Image]) -> None:
        plan_vision(self._survey.vision, images, self._context.budget, self._splits_images)

    def _settle(self) -> Account | None:
        """Account for everything that the step was to compute, and that we were to check."""
        if not self._is_in_step:
            return None
        self._is_in_step = False
        for rotary_tap in self._survey.rotaries:
            rotary_tap.end_step()
        left_out = [] if self._runner is None else self._runner.end_step()
        for segment in left_out:
            self._survey.decoder[0].report_dropped(segment)
        for tap in self._survey.decoder:
            tap.end_step(left_out)
        for vision_tap in self._survey.vision:
            vision_tap.settle()
        return "history"


def _manifest(
    worker: Worker, settings: Settings, device: torch.device, layers: list[Layer]
) -> Manifest:
    config = worker.vllm_config
    recorded = {name: x for name, x in settings.to_dict().items() if name != "shadow"}
    recorded["tensor_parallel_size"] = config.parallel_config.tensor_parallel_size
    recorded["world_size"] = config.parallel_config.world_size
    return Manifest(
        model=config.model_config.served_model_name,
        device=_describe(device),
        dtype=str(config.model_config.dtype).removeprefix("torch."),
        layers=tuple(layers),
        rank=worker.rank,
        versions=installed_versions(),
        settings=recorded,
        started=time.time(),
    )


def _describe(device: torch.device) -> str:
    return f"cuda ({current_platform.get_device_name()})" if device.type == "cuda" else device.type


def _answer_calls(worker: Worker, status: Status, flush: Callable[[], None]) -> None:
    expose(worker, STATUS_METHOD, lambda: plain(status.copy()))
    expose(worker, "vllm_toy_flush", flush)


@contextlib.contextmanager
def _starting(worker: Worker) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.error(
            "Shadow mode could not start, and serving goes on unchecked. %s",
            printable(f"{type(error).__name__}: {error}"),
            exc_info=True,
        )
        _answer_calls(worker, Status(errors=1), lambda: None)


def _prepare(worker: Worker, settings: Settings) -> None:
    with _starting(worker):
        prepare_graphs(worker, settings)


def _start(worker: Worker, settings: Settings, text_config: object) -> None:
    with _starting(worker):
        session = Session(worker, settings, text_config)
        checker = session.checker
        expose(worker, "vllm_toy_session", session)
        _answer_calls(worker, checker.status, lambda: checker.flush(_FLUSH_SECONDS))


def attach(worker: Worker, settings: Settings) -> None:
    """Call before the model is built. Checks begin after warm-up, and so never see it."""
    remember_arguments()
    with _starting(worker):
        # It has the user's overrides by now. Building the model may write to it.
        text_config = copy.deepcopy(worker.vllm_config.model_config.hf_text_config)
        after_loading(worker, lambda: _prepare(worker, settings))
        after_first_warm_up(worker, lambda: _start(worker, settings, text_config))
