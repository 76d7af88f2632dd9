"""Shadow mode in one worker, from the end of warm-up to shutdown."""

import atexit
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from vllm_toy.integration.attention import remember_arguments
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.requests import Image, Requests
from vllm_toy.integration.runners import runner_for
from vllm_toy.log import logger
from vllm_toy.settings import Settings
from vllm_toy.shadow.budget import Account, TimeBudget
from vllm_toy.shadow.checker import Checker
from vllm_toy.shadow.decoder.planner import Planner
from vllm_toy.shadow.survey import Survey
from vllm_toy.shadow.tap import Context
from vllm_toy.shadow.vision import tap as vision
from vllm_toy.trace.recorder import Recorder, installed_versions
from vllm_toy.trace.schema import STATUS_METHOD, Manifest, plain
from vllm_toy.trace.writer import TraceWriter

# vLLM kills a worker a few seconds after asking it to stop.
_SHUTDOWN_SECONDS = 3.0
_FLUSH_SECONDS = 120.0
# A longer gap between steps is idle time, which earns no budget.
_MAX_GAP_SECONDS = 0.1


class Session:
    def __init__(self, worker: Any, settings: Settings) -> None:
        assert settings.shadow is not None
        runner, config, model = worker.model_runner, worker.vllm_config, worker.get_model()
        device = next(model.parameters()).device
        self.requests = Requests(settings.shadow_parity)
        self._runner = runner_for(runner, self.requests)
        self._survey = survey = Survey.of(model, config, self._runner)
        manifest = Manifest(
            model=config.model_config.served_model_name,
            device=_describe(device),
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            layers=tuple(survey.layers),
            rank=worker.rank,
            versions=installed_versions(),
            settings={name: x for name, x in settings.to_dict().items() if name != "shadow"}
            | {"tensor_parallel_size": config.parallel_config.tensor_parallel_size},
            started=time.time(),
        )
        writer = TraceWriter(settings.shadow, manifest, settings.shadow_max_size)
        budget = TimeBudget(settings.shadow_budget)
        self.checker = Checker(Recorder(writer), settings, budget, device, worker.rank)
        self._context = Context(budget, self.checker)
        self.planner = Planner(survey.decoder, budget, self.checker.skip)
        self._begin = self._context.guard(self._plan)
        self._is_in_step = False
        self._end = self._context.guard(self._settle)
        self._left_at = time.perf_counter()
        self._splits_images = (
            getattr(config.model_config.multimodal_config, "mm_encoder_tp_mode", None) == "data"
        )

        survey.install(self._context)
        if self._runner is not None and survey.decoder:
            self._runner.follow_calls(self._context)
        if self._runner is not None and survey.vision:
            self._runner.follow_images(self._context, self._plan_vision)
        wrap(runner, "execute_model", self._execute_model)
        wrap(runner, "sample_tokens", self._sample_tokens)
        wrap(worker, "shutdown", self._shutdown)
        atexit.register(self.checker.flush, _SHUTDOWN_SECONDS)
        setattr(worker, STATUS_METHOD, lambda: plain(self.checker.status.copy()))
        worker.vllm_toy_flush = lambda: self.checker.flush(_FLUSH_SECONDS)
        self._announce(manifest, writer, settings)

    def _announce(self, manifest: Manifest, writer: TraceWriter, settings: Settings) -> None:
        logger.info(
            "Shadow mode checks %d vision and %d decoder layers, with a budget of %s, into %s.",
            len(self._survey.vision),
            len(self._survey.decoder),
            settings.shadow_budget,
            writer.path,
        )
        for reason in dict.fromkeys(
            layer.unchecked for layer in manifest.layers if layer.unchecked
        ):
            logger.warning("Shadow mode leaves layers unchecked: %s.", reason)
        for design in dict.fromkeys(layer.design for layer in manifest.layers if layer.design):
            logger.info("Shadow mode allows for a back end's design: %s.", design)

    def _execute_model(
        self, original: Callable[..., Any], scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if kwargs.get("dummy_run") or kwargs.get("warmup_mode"):
            return original(scheduler_output, *args, **kwargs)

        with self._serving():
            self._begin(scheduler_output)
            output = original(scheduler_output, *args, **kwargs)
            if output is not None:  # Otherwise the step goes on in `sample_tokens`.
                self._end()
        return output

    def _sample_tokens(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._serving():  # vllm-gaudi runs the model here.
            output = original(*args, **kwargs)
            self._end()
        return output

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        context, start = self._context, time.perf_counter()
        context.serving = True
        try:
            yield
        finally:
            context.serving = False
            gap = start - self._left_at
            self._left_at = time.perf_counter()
            context.budget.earn(self._left_at - start + min(gap, _MAX_GAP_SECONDS))

    def _plan(self, scheduler_output: Any) -> Account:
        self._settle()  # In case the last step had no `sample_tokens`.
        self._is_in_step = True
        try:
            self.requests.update(scheduler_output)
        finally:  # Histories must not outlive their requests.
            self.planner.plan(self.requests)
        if self._survey.rotary is not None:
            self._survey.rotary.begin_step()
        if self._runner is None:
            self._plan_vision(self.requests.images)
        else:
            self._runner.begin_step(scheduler_output)
        return "history"

    def _plan_vision(self, images: list[Image]) -> None:
        vision.plan(self._survey.vision, images, self._context, self._splits_images)

    def _settle(self) -> Account | None:
        """Account for everything that the step was to compute, and that we were to check."""
        if not self._is_in_step:
            return None
        self._is_in_step = False
        left_out = [] if self._runner is None else self._runner.end_step()
        for segment in left_out:
            self._survey.decoder[0].report_dropped(segment)
        for tap in self._survey.decoder:
            tap.end_step(left_out)
        for vision_tap in self._survey.vision:
            vision_tap.settle()
        return "history"

    def _shutdown(self, original: Callable[[], None]) -> None:
        self.checker.flush(_SHUTDOWN_SECONDS)
        original()


def _describe(device: Any) -> str:
    from vllm.platforms import current_platform

    return f"cuda ({current_platform.get_device_name()})" if device.type == "cuda" else device.type


def attach(wrapper: Any, settings: Settings) -> None:
    """Call before the model is built. Taps go in after warm-up, and so never see it."""
    worker = wrapper.worker
    remember_arguments()

    def warm_up(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not hasattr(worker, "vllm_toy_session"):
            worker.vllm_toy_session = Session(worker, settings)
        return result

    wrap(worker, "compile_or_warm_up_model", warm_up)
