"""Makes a step of an engine in this process fail, and lets the engine go on afterwards."""

import contextlib
from unittest import mock


class StepFailed(RuntimeError):
    pass


def worker_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker


def raising(owner, method):
    return mock.patch.object(owner, method, side_effect=StepFailed("planted"))


def fail_next_step(llm, failure):
    """Run one step inside the context manager `failure`, and return whether it raised."""
    with failure, contextlib.suppress(StepFailed):
        llm.llm_engine.step()
        return False
    return True
