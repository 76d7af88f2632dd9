"""Shadow mode's CPU time, read apart from the budget's own accounts."""

import threading
import time
from collections.abc import Callable
from unittest import mock

import psutil

from scripts.benchmarks.live.load import Load
from vllm_toy.shadow.context import Context


def _elsewhere(load: Load) -> list[float]:
    """In its threads, and in the reference's process."""
    ours = {x.native_id for x in threading.enumerate() if x.name.startswith("vllm_toy")}
    threads = [x for x in psutil.Process().threads() if x.id in ours]
    process = load.session.model_check.sender.process
    in_threads = sum(x.user_time + x.system_time for x in threads) + process.watchdog_seconds
    child = psutil.Process(process.pid).cpu_times()
    return [in_threads, child.user + child.system]


def shares(load: Load, seconds: float) -> list[float]:
    """Of the serving time: in hooks on the serving thread, in threads, and in the process.

    A pass over the whole model spends many seconds' earnings at once, so the window runs from the
    end of one to the end of another.
    """
    in_hooks = 0.0
    run = Context.run

    def timed(context: Context, hook: Callable[..., None], *args: object, **kwargs: object) -> None:
        nonlocal in_hooks
        start = time.perf_counter()
        run(context, hook, *args, **kwargs)
        in_hooks += time.perf_counter() - start

    load.serve_through_a_pass()
    before = _elsewhere(load)
    began = time.perf_counter()
    with mock.patch.object(Context, "run", timed):
        load.serve_for(seconds)
        load.serve_through_a_pass()
    served = time.perf_counter() - began
    spent = [in_hooks, *(b - a for a, b in zip(before, _elsewhere(load), strict=True))]
    return [x / served for x in spent]
