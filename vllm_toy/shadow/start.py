"""Starts shadow mode in a worker. If it cannot start, the worker serves without it."""

import contextlib
import copy
import re
import time
from collections.abc import Callable, Iterator

from vllm.platforms import current_platform

from vllm_toy.integration.capture import Replays, prepare_graphs
from vllm_toy.integration.coverage import TOKENIZER, Feature, features_on
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.worker import after_first_warm_up, after_loading, describe_device, expose
from vllm_toy.log import logger
from vllm_toy.settings import Settings
from vllm_toy.shadow.model.start import ModelCheckBuilder
from vllm_toy.shadow.session import Session
from vllm_toy.shadow.steps import paths_on
from vllm_toy.text import printable
from vllm_toy.trace.run import this_machine
from vllm_toy.trace.schema import STATUS_METHOD, Manifest, Status, installed_versions, plain
from vllm_toy.trace.writer import TraceWriter

_FLUSH_SECONDS = 120.0
_LORA = Feature("LoRA adapters", "only attention is checked for the requests that use one")


def attach(worker: Worker, settings: Settings) -> None:
    """Tie shadow mode to the worker's life. Call it before the model is built.

    Checks begin after warm-up, and so never see it.
    """
    replays: Replays | None = None

    def tap_graphs() -> None:
        nonlocal replays
        with _starting(worker):
            if settings.shadow_graphs:
                keeps_all = settings.shadow_budget == "all" or settings.capture
                replays = prepare_graphs(worker, keeps_all)

    def start_session() -> None:
        with _starting(worker, writer):
            session = Session(worker, settings, text_config, builder, writer, replays)
            expose(worker, "vllm_toy_session", session)
            _answer_calls(worker, session.checker.status, lambda: session.flush(_FLUSH_SECONDS))

    with _starting(worker):
        writer = _open_run(worker, settings)
        # The configuration has the user's overrides by now. Building the model may write to it.
        text_config = copy.deepcopy(worker.vllm_config.model_config.hf_text_config)
        builder = ModelCheckBuilder(worker, settings)
        after_loading(worker, tap_graphs)
        after_first_warm_up(worker, start_session)


@contextlib.contextmanager
def _starting(worker: Worker, writer: TraceWriter | None = None) -> Iterator[None]:
    """Log and count an error of the start, and let the worker serve without shadow mode."""
    try:
        yield
    except Exception as error:
        logger.error(
            "Shadow mode could not start, and serving goes on unchecked. %s",
            printable(f"{type(error).__name__}: {error}"),
            exc_info=True,
        )
        _answer_calls(worker, Status(errors=1), lambda: None)
        if writer is not None:
            writer.release_lock()
            with contextlib.suppress(OSError):
                writer.write_status(Status(errors=1))


def _answer_calls(worker: Worker, status: Status, flush: Callable[[], None]) -> None:
    expose(worker, STATUS_METHOD, lambda: plain(status.copy()))
    expose(worker, "vllm_toy_flush", flush)


def _open_run(worker: Worker, settings: Settings) -> TraceWriter:
    """Open the worker's run in the trace, before its model loads.

    A start that is slow, or fails, then shows as a start without checks, and a report cannot
    mistake an older run for the newest.
    """
    assert settings.shadow is not None
    writer = TraceWriter(settings.shadow, _manifest(worker, settings), settings.shadow_max_size)
    writer.write_status(Status())
    writer.hold_lock()
    return writer


def _manifest(worker: Worker, settings: Settings) -> Manifest:
    config = worker.vllm_config
    recorded = {name: x for name, x in settings.to_dict().items() if name != "shadow"}
    recorded["tensor_parallel_size"] = config.parallel_config.tensor_parallel_size
    recorded["world_size"] = config.parallel_config.world_size
    features = [*features_on(config), TOKENIZER] + ([_LORA] if config.lora_config else [])
    return Manifest(
        model=config.model_config.served_model_name,
        device=describe_device(current_platform.device_type),
        dtype=str(config.model_config.dtype).removeprefix("torch."),
        layers=(),
        rank=worker.rank,
        versions=installed_versions(),
        settings=recorded,
        started=time.time(),
        start_id=_start_id(config),
        machine=this_machine(),
        keeps_status=True,
        is_starting=True,
        features=tuple(features),
        paths=paths_on(config),
    )


def _start_id(config: VllmConfig) -> str:
    """An id that all ranks of this start share. Empty where each builds its own configuration."""
    parallel = config.parallel_config
    if parallel.nnodes > 1 or parallel.distributed_executor_backend == "external_launcher":
        return ""
    return re.sub(r"_dp\d+\Z", "", config.instance_id)
