"""Ties shadow mode to a worker's life. If it cannot start, the worker serves without it."""

import contextlib
import copy
from collections.abc import Callable, Iterator

from vllm_toy.integration.attention import remember_arguments
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.worker import after_first_warm_up, after_loading, expose
from vllm_toy.log import logger
from vllm_toy.settings import Settings
from vllm_toy.shadow.decoder.graphs import prepare_graphs
from vllm_toy.shadow.model.start import ModelCheckBuilder
from vllm_toy.shadow.run_start import open_run
from vllm_toy.shadow.session import Session
from vllm_toy.text import printable
from vllm_toy.trace.schema import STATUS_METHOD, Status, plain
from vllm_toy.trace.writer import TraceWriter

_FLUSH_SECONDS = 120.0


def _answer_calls(worker: Worker, status: Status, flush: Callable[[], None]) -> None:
    expose(worker, STATUS_METHOD, lambda: plain(status.copy()))
    expose(worker, "vllm_toy_flush", flush)


@contextlib.contextmanager
def _starting(worker: Worker, writer: TraceWriter | None = None) -> Iterator[None]:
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


def _prepare(worker: Worker, settings: Settings) -> None:
    with _starting(worker):
        prepare_graphs(worker, settings)


def _start(
    worker: Worker,
    settings: Settings,
    text_config: object,
    model: ModelCheckBuilder,
    writer: TraceWriter,
) -> None:
    with _starting(worker, writer):
        session = Session(worker, settings, text_config, model, writer)
        expose(worker, "vllm_toy_session", session)
        _answer_calls(worker, session.checker.status, lambda: session.flush(_FLUSH_SECONDS))


def attach(worker: Worker, settings: Settings) -> None:
    """Call before the model is built. Checks begin after warm-up, and so never see it."""
    remember_arguments()
    with _starting(worker):
        writer = open_run(worker, settings)
        # It has the user's overrides by now. Building the model may write to it.
        text_config = copy.deepcopy(worker.vllm_config.model_config.hf_text_config)
        model = ModelCheckBuilder(worker, settings)
        after_loading(worker, lambda: _prepare(worker, settings))
        after_first_warm_up(worker, lambda: _start(worker, settings, text_config, model, writer))
