"""Shadow mode in one worker, from the end of warm-up to shutdown."""

import atexit
import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator, Mapping, Sequence

import torch

from vllm_toy.integration.capture import Replays
from vllm_toy.integration.coverage import Feature, splits_images
from vllm_toy.integration.draws import DrawTap, returns_tokens, why_draws_unseen
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.requests import EncoderInput, Requests, RequestState, Segment
from vllm_toy.integration.runners import runner_for
from vllm_toy.integration.taps import follow_logits
from vllm_toy.integration.worker import (
    before_shutdown,
    describe_device,
    device_of,
    follow_steps,
)
from vllm_toy.log import logger
from vllm_toy.results.request_ids import client_id
from vllm_toy.settings import Settings
from vllm_toy.shadow.budget import Account, TimeBudget
from vllm_toy.shadow.checker import Checker
from vllm_toy.shadow.context import Context
from vllm_toy.shadow.control import CheckRequests, Controls
from vllm_toy.shadow.decoder.planner import Planner
from vllm_toy.shadow.decoder.sweep import Sweep
from vllm_toy.shadow.discovery import Discovery
from vllm_toy.shadow.encoder import plan_encoders
from vllm_toy.shadow.model.check import LeaderCheck
from vllm_toy.shadow.model.start import ModelCheckBuilder, is_first_rank
from vllm_toy.shadow.sampler import SamplerCheck
from vllm_toy.shadow.steps import StepTracker
from vllm_toy.text import printable
from vllm_toy.trace.recorder import Recorder
from vllm_toy.trace.schema import Ask, Layer, Plan
from vllm_toy.trace.writer import TraceWriter

# vLLM kills a worker a few seconds after asking it to stop, if it waits at all.
_SHUTDOWN_SECONDS = 3.0


class Session:
    """Plans each step's checks before the model runs, and accounts for them afterwards."""

    def __init__(
        self,
        worker: Worker,
        settings: Settings,
        text_config: object,
        builder: ModelCheckBuilder,
        writer: TraceWriter,
        replays: Replays | None,
    ) -> None:
        config = worker.vllm_config
        model = worker.get_model()
        device = device_of(worker)
        self.requests = Requests(settings.shadow_parity)
        self._runner = runner_for(worker.model_runner, self.requests)
        self._discovery = Discovery.of(model, config, self._runner, text_config)
        has_reference = builder.discover(self._discovery, self._runner)

        draw_tap = self._tap_sampler(worker, writer)
        _list_layers(writer, self._discovery.layers, device.type)
        accounts = _accounts(self._discovery, has_reference, has_sampler=draw_tap is not None)
        budget = TimeBudget(settings.shadow_budget, accounts, _has_every_core(device))
        self.checker = Checker(Recorder(writer), settings, budget, device, worker.rank)
        self.planner = Planner(self._discovery.decoder, budget, self.checker.skip)
        self._context = Context(budget, self.checker)
        self._controls = Controls(settings, self.checker.status, writer.manifest.started)
        self.checker.on_tick = self._controls.poll
        self._asks = CheckRequests(self._controls, self.checker.status if is_first_rank() else None)
        self._steps = StepTracker(self.requests)
        self._is_closed = False
        self._is_paused = False
        self._segments: list[Segment] = []  # Those of the step under way that may be checked.
        self._in_full: list[Segment] = []
        self._splits_images = splits_images(config)

        self._announce(writer, settings)
        for error in self._discovery.errors:
            self.checker.count_error(error)
        self._discovery.install(self._context)
        self._sweep = Sweep(self._discovery.decoder, self._context)
        self.model_check = builder.build(self._runner, self._context, self._controls.pauses)
        self._sampler_check = SamplerCheck(draw_tap, self._context) if draw_tap else None
        self._follow(worker, replays)

    def _tap_sampler(self, worker: Worker, writer: TraceWriter) -> DrawTap | None:
        """Return the tap, if the sampler is this worker's to check. The manifest says which."""
        if not returns_tokens(worker):
            return None
        why = why_draws_unseen(worker.vllm_config)
        manifest = writer.manifest
        if why is None and self._runner is not None:
            writer.manifest = dataclasses.replace(manifest, checks_sampler=True)
            return DrawTap(worker, self.requests, self._runner)
        unseen = Feature("the sampler", why or "this model runner's layout of a step is unknown")
        logger.warning("Shadow mode leaves the sampler unchecked: %s.", unseen.why)
        writer.manifest = dataclasses.replace(manifest, features=(*manifest.features, unseen))
        return None

    def _follow(self, worker: Worker, replays: Replays | None) -> None:
        """Hook into the runner, its graphs and its steps."""
        guard = self._context.guard
        listeners = [self._sampler_check.on_logits] if self._sampler_check else []
        if isinstance(self.model_check, LeaderCheck):
            listeners.append(self.model_check.on_logits)
        if listeners:
            follow_logits(worker.model_runner, *listeners)
        if self._runner is not None and (self._discovery.decoder or self.model_check or listeners):
            self._runner.follow_calls(guard)
            self.requests.rejections.follow(worker, guard)
            if replays is not None:  # Only once the runner follows calls.
                replays.follow(guard)
        if self._runner is not None and self._discovery.encoders:
            self._runner.follow_images(guard, self._plan_encoders)
        before_shutdown(worker, self._close)
        atexit.register(self._close)
        # Last, because no hook acts outside a step: a start that fails leaves them all idle.
        follow_steps(
            worker, self._serving, self._begin_step, self._end_step, self.requests.abandon_step
        )

    def flush(self, timeout: float) -> None:
        if self.model_check is not None:
            self.model_check.flush(timeout)
        self.checker.flush(timeout)

    def _close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        self.checker.write_status()  # In case we are killed meanwhile.
        if self.model_check is not None:
            with self.checker.contained():
                self.model_check.flush(_SHUTDOWN_SECONDS)
                self.model_check.close()
        self.checker.flush(max(0.0, deadline - time.monotonic()))
        self.checker.close()

    def _announce(self, writer: TraceWriter, settings: Settings) -> None:
        logger.info(
            "Shadow mode checks %d encoder and %d decoder layers, with a budget of %s, into %s.",
            len(self._discovery.encoders),
            len(self._discovery.decoder),
            settings.shadow_budget,
            writer.path,
        )
        reasons = [layer.unchecked for layer in self._discovery.layers if layer.unchecked]
        for reason in dict.fromkeys(reasons):
            logger.warning("Shadow mode leaves layers unchecked: %s.", reason)
        designs = [layer.design for layer in self._discovery.layers if layer.design]
        for design in dict.fromkeys(designs):
            logger.info("Shadow mode allows for a back end's design: %s.", design)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        self._context.budget.begin_serving()
        self._context.serving = True
        try:
            yield
        finally:
            self._context.serving = False
            self._context.budget.end_serving()

    def _begin_step(self, scheduler_output: object) -> None:
        self._context.run(self._plan, scheduler_output)
        is_busy = self.planner.is_checking
        if self.model_check is not None:
            self._context.run(self.model_check.begin_step, self._segments, self._in_full)
            is_busy |= self.model_check.is_copying
        if self._sampler_check is not None:
            self._context.run(self._sampler_check.begin_step, self._segments, self._in_full)
        self._context.run(self._sweep.begin_step, self._segments, is_busy)

    def _end_step(self) -> None:
        if self.model_check is not None:
            self._context.run(self.model_check.end_step)
        self._context.run(self._sweep.end_step)
        self._context.run(self._settle)

    def _apply_controls(self) -> None:
        budget = self._context.budget
        self._is_paused = self._controls.pauses()
        self.checker.status.paused_steps += self._is_paused
        if budget.share != self._controls.budget:
            budget.set_share(self._controls.budget)
            self.planner.forget()

    def _plan(self, scheduler_output: object) -> None:
        """Follow the scheduler, and give each tap its tasks for the step."""
        self._apply_controls()
        self._segments = []
        self._in_full = []
        try:
            self.requests.update(scheduler_output)
            self.checker.step = self._steps.next()
            refused = self._asks.admit(self.requests)
            self._choose_segments()
            self._note_plans(refused)
        finally:  # Histories must not outlive their requests.
            if self._is_paused:
                self.planner.forget()
            else:
                self.planner.plan(self.requests, self._in_full, self._sweep.hits)
        for rotary_tap in self._discovery.rotaries:
            rotary_tap.begin_step(self.requests.segments.values())
        if self._runner is None:
            self._plan_encoders(self.requests.images)
        else:
            self._runner.begin_step(scheduler_output)

    def _choose_segments(self) -> None:
        is_unlimited = self._context.budget.unlimited
        if not self._is_paused:
            self._segments = list(self.requests.checkable.values())
        self._in_full = [x for x in self._segments if is_unlimited or x.request in self._asks]
        self._context.is_asked = bool(self._in_full)

    def _note_plans(self, refused: Mapping[RequestState, Ask]) -> None:
        """Record what each request is owed. An accepted one is owed its checks even in a pause."""
        checks_all = self._context.budget.unlimited and not self._is_paused
        for segment in self.requests.segments.values():
            is_asked = segment.request in self._asks
            if not is_asked and not checks_all:
                continue
            plan = self._steps.plan(segment)
            self.checker.plan(plan, is_asked)
            if segment.request.asks_for_check and is_first_rank():
                loss = self._steps.cache_loss(segment, plan)
                if loss is not None:
                    name = printable(client_id(plan.request))
                    logger.warning("Request %s asked for a full check. %s", name, loss.sentence)
        for request, why in () if checks_all else refused.items():
            self.checker.plan(Plan(request.label, refusal=why.value), is_asked=False)

    def _plan_encoders(self, images: list[EncoderInput]) -> None:
        if self._is_paused:
            return
        in_full = {segment.request.label for segment in self._in_full}
        budget = self._context.budget
        plan_encoders(self._discovery.encoders, images, budget, self._splits_images, in_full)

    def _settle(self) -> None:
        """Account for everything that the step was to compute, and that we were to check."""
        for rotary_tap in self._discovery.rotaries:
            rotary_tap.end_step()
        left_out = [] if self._runner is None else self._runner.end_step()
        for segment in left_out if self._discovery.decoder else ():
            self._discovery.decoder[0].report_dropped(segment)
        for tap in self._discovery.decoder:
            tap.end_step(left_out)
        for encoder_tap in self._discovery.encoders:
            encoder_tap.settle(self.requests.is_step_abandoned)


def _has_every_core(device: torch.device) -> bool:
    return device.type == "cpu" and torch.get_num_threads() >= len(os.sched_getaffinity(0))


def _accounts(discovery: Discovery, has_reference: bool, has_sampler: bool) -> list[Account]:
    accounts: list[Account] = ["history"]
    if discovery.encoders:
        accounts.append("vision")
    if discovery.decoder:
        accounts += ["prefill", "decode", "sweep"]
    if has_reference:
        accounts += ["model", "spare"]
    if has_sampler:
        accounts.append("sampler")
    return accounts


def _list_layers(writer: TraceWriter, layers: Sequence[Layer], device_type: str) -> None:
    """Add the layers to the manifest. `device_type` is where the weights turned out to be."""
    manifest = dataclasses.replace(
        writer.manifest,
        layers=tuple(layers),
        device=describe_device(device_type),
        is_starting=False,
    )
    writer.restore()
    writer.write_manifest(manifest)
