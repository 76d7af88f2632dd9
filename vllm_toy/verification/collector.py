"""Has an engine's workers record, and brings their recordings into one folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_toy.integration import verify_calls as calls
from vllm_toy.integration.coverage import first_reason, why_positions_unknown


class Collector:
    """Records one workload. Each method may raise `EngineLost`."""

    def __init__(self, call: Callable[..., list[Any]], folder: Path, whole_up_to: int) -> None:
        """`call` calls a method of every worker. Longer prompts than `whole_up_to` are sampled."""
        self._call = call
        self._folder = folder
        self._whole_up_to = whole_up_to
        self._problems: list[str | None] = []

    @property
    def problem(self) -> str | None:
        """Why the recording is incomplete, if it is."""
        return next(filter(None, self._problems), None)

    def start(self) -> None:
        self._problems += self._call(calls.START_RECORDING, str(self._folder), self._whole_up_to)

    def collect(self) -> None:
        """Bring in what has been recorded so far. Call it while no request runs."""

    def stop(self) -> None:
        """Collect the rest, and leave the workers as they were. Safe after a failed `start`."""
        self._problems += self._call(calls.STOP_RECORDING)


def why_no_recording(config: Any) -> str | None:
    """Why only this engine's outputs can be judged, if so."""
    parallel = config.parallel_config
    splits = ("decode_context_parallel_size", "prefill_context_parallel_size")
    reasons = {
        "pipeline parallelism splits the layers": parallel.pipeline_parallel_size > 1,
        "data parallelism splits the requests": parallel.data_parallel_size > 1,
        "context parallelism splits the tokens": any(getattr(parallel, x, 1) > 1 for x in splits),
        "micro-batching splits a step": getattr(parallel, "use_ubatching", False),
    }
    return first_reason(reasons) or why_positions_unknown(config)
