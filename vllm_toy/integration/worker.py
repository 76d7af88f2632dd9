"""Hooks into the life of a worker: its start, its steps and its end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import Worker

_AFTER_LOADING = "vllm_toy_after_loading"


def before_worker_imports(callback: Callable[[Any, int], None]) -> None:
    """Call `callback` with a worker's configuration and rank, before its class is imported.

    That takes seconds. A worker in a spawned process of its own loads plugins too late for this.
    """
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def init_worker(original: Callable[..., None], wrapper: Any, all_kwargs: list[Any]) -> None:
        kwargs = all_kwargs[wrapper.rpc_rank]
        callback(kwargs["vllm_config"], kwargs["rank"])
        original(wrapper, all_kwargs)

    wrap(WorkerWrapperBase, "init_worker", init_worker, "self", "all_kwargs")


def on_worker_start(prepare: Callable[[Worker], None]) -> None:
    """Call `prepare` in every worker, once it has its device and before it builds the model."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def init_device(original: Callable[[Any], None], wrapper: Any) -> None:
        original(wrapper)
        prepare(wrapper.worker)

    # Plugins load inside `init_worker`, so this is the first call that a worker's plugin sees.
    wrap(WorkerWrapperBase, "init_device", init_device, "self")


def after_loading(worker: Worker, callback: Callable[[], None]) -> None:
    """Call `callback` once the worker has loaded its model."""
    callbacks = vars(worker).setdefault(_AFTER_LOADING, [])
    callbacks.append(callback)

    def load_model(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        for each in callbacks:
            each()

    wrap(worker, "load_model", load_model)


def after_first_warm_up(worker: Worker, callback: Callable[[], None]) -> None:
    """Call `callback` once the worker has compiled and captured its model, the first time only."""
    is_first = True

    def warm_up(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        result = original(*args, **kwargs)
        if is_first:
            is_first = False
            callback()
        return result

    wrap(worker, "compile_or_warm_up_model", warm_up)


def before_shutdown(worker: Worker, callback: Callable[[], None]) -> None:
    def shutdown(original: Callable[[], None]) -> None:
        callback()
        original()

    wrap(worker, "shutdown", shutdown)


def expose(worker: Worker, name: str, value: object) -> None:
    """Add an attribute to the worker. `collective_rpc` can call a function by this name."""
    setattr(worker, name, value)


def follow_steps(
    worker: Worker,
    serving: Callable[[], AbstractContextManager[None]],
    begin: Callable[[Any], None],
    end: Callable[[], None],
    abandon: Callable[[], None],
) -> None:
    """Run each part of a real step inside `serving()`. `begin` is given its `SchedulerOutput`.

    `end` follows each `begin` once. If the step raises, or the next one begins before it has
    sampled, `abandon` is called first.
    """
    is_open = False

    def close(is_complete: bool) -> None:
        nonlocal is_open
        if is_open:
            is_open = False
            if not is_complete:
                abandon()
            end()

    def run(part: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return part(*args, **kwargs)
        except BaseException:
            close(is_complete=False)
            raise

    def execute_model(
        original: Callable[..., Any], scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        nonlocal is_open
        if kwargs.get("dummy_run") or kwargs.get("warmup_mode"):
            return original(scheduler_output, *args, **kwargs)
        with serving():
            close(is_complete=False)
            is_open = True
            begin(scheduler_output)
            output = run(original, scheduler_output, *args, **kwargs)
            if output is not None:  # Otherwise the step goes on in `sample_tokens` or `pool`.
                close(is_complete=True)
        return output

    def finish(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with serving():  # vllm-gaudi runs the model here.
            output = run(original, *args, **kwargs)
            close(is_complete=True)
        return output

    runner = worker.model_runner
    wrap(runner, "execute_model", execute_model)
    wrap(runner, "sample_tokens", finish)
    if hasattr(runner, "pool"):
        wrap(runner, "pool", finish)


def device_of(worker: Worker) -> torch.device:
    """The device that the loaded model's weights are on."""
    return next(worker.get_model().parameters()).device


def describe_device(device_type: str) -> str:
    """The device as reports name it, such as "cuda (NVIDIA H100)"."""
    from vllm.platforms import current_platform

    return f"cuda ({current_platform.get_device_name()})" if device_type == "cuda" else device_type
