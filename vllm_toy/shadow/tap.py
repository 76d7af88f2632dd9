"""What every tap shares: the session's state, a guard for its hooks, and the turns of heads."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from vllm_toy.shadow.budget import Account, TimeBudget
from vllm_toy.shadow.checker import Checker

# Query rows in a sampled check.
SAMPLED_ROWS = 32
_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "proj", "dense", "wo")


@dataclass
class Context:
    budget: TimeBudget
    checker: Checker
    serving: bool = False  # Inside a real step, and not a dummy run.

    def guard(self, hook: Callable[..., Account | None]) -> Callable[..., None]:
        """Run `hook` in real steps only, contain its errors, and charge the account it returns."""

        @functools.wraps(hook)
        def guarded(*args: Any, **kwargs: Any) -> None:
            if self.serving:
                start = time.perf_counter()
                with self.checker.contained():
                    if (account := hook(*args, **kwargs)) is not None:
                        self.budget.spend(account, time.perf_counter() - start)

        return guarded


def turn_of(total: int, at_most: int, turn: int) -> slice:
    """Cut `range(total)` into runs of `at_most`, but at least one, and pick each in turn."""
    size = max(1, at_most)
    start = turn % -(-total // size) * size
    return slice(start, min(total, start + size))


def output_projection(parent: nn.Module) -> Any:
    found = (getattr(parent, name, None) for name in _PROJECTIONS)
    return next((module for module in found if isinstance(module, nn.Module)), None)
