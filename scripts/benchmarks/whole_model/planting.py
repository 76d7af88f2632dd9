"""Puts a fault into a running engine, and takes it out again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from scripts.benchmarks.whole_model import faults

PLANTER = "scripts.benchmarks.whole_model.planting.Planter"
_planted = contextlib.ExitStack()


class Planter:
    """For `worker_extension_cls`."""

    def module_paths(self: Any) -> list[str]:
        return [path for path, _ in self.get_model().named_modules()]

    def plant(self: Any, fault: str, path: str, rank: int | None) -> bool:
        """Return whether the module can have this fault."""
        if rank not in (None, self.rank):
            return True
        is_decoding = False

        def execute(sound: Callable[..., Any], step: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_decoding
            has_prefill = step.total_num_scheduled_tokens > len(step.num_scheduled_tokens)
            is_decoding = not has_prefill and not step.scheduled_new_reqs
            return sound(step, *args, **kwargs)

        site = faults.Site(self.get_model().get_submodule(path), _planted, lambda: is_decoding)
        site.wrap(self.model_runner, "execute_model", execute)
        try:
            with torch.inference_mode():
                getattr(faults, fault)(site)
        except faults.Inapplicable:
            return False
        return True

    def cure(self) -> None:
        with torch.inference_mode():
            _planted.close()


@contextlib.contextmanager
def planted(llm: Any, fault: str, path: str, rank: int | None = None) -> Iterator[bool]:
    """`fault` names a function in `faults.py`. Yields whether it applies to that module."""
    try:
        yield all(llm.collective_rpc("plant", args=(fault, path, rank)))
    finally:
        llm.collective_rpc("cure")
