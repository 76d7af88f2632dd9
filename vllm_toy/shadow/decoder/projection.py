"""The tap on a decoder layer's output projection, in eager mode."""

from typing import NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from vllm_toy.integration.copies import to_host
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.jobs import LayerJob
from vllm_toy.shadow.tap import Context, LinearOutput, projected_rows


class _Waiting(NamedTuple):
    job: LayerJob
    rows: slice  # Among the call's flattened tokens.


class ProjectionTap:
    """Holds jobs back until their rows have been projected. Without a module, it holds none."""

    def __init__(self, module: nn.Module | None, context: Context) -> None:
        self._module = module
        self._checker = context.checker
        self._on_output = context.guard(self._add_projection)
        self._waiting: list[_Waiting] = []
        self._hook: RemovableHandle | None = None

    def submit(self, job: LayerJob, rows: slice) -> None:
        if self._module is None:
            self._checker.submit(job)
            return
        self._waiting.append(_Waiting(job, rows))
        if self._hook is None:  # Only now, so that other calls pay nothing.
            self._hook = self._module.register_forward_hook(self._on_output)

    def end_step(self, has_failed: bool) -> None:
        if self._waiting and not has_failed:
            self._module = None  # The model bypassed what we took for its output projection.
        for waiting in self._take_waiting():
            self._checker.submit(waiting.job)

    def _add_projection(
        self, module: nn.Module, args: object, output: LinearOutput
    ) -> Account | None:
        waiting = self._take_waiting()
        for job, rows in waiting:
            with self._checker.contained():  # The check can do without it.
                job.tensors["projected"] = to_host(projected_rows(output)[rows])
            self._checker.submit(job)
        return waiting[0].job.phase if waiting else None

    def _take_waiting(self) -> list[_Waiting]:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
        waiting = self._waiting
        self._waiting = []
        return waiting
