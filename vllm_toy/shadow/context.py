"""What every tap shares: the budget, the checker, a guard for hooks, and turn-taking."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from vllm_toy.shadow.budget import Account, TimeBudget
from vllm_toy.shadow.checker import Checker

# Query rows in a sampled check.
SAMPLED_ROWS = 32

# vLLM's linear layers return their bias too.
LinearOutput = Tensor | tuple[Tensor, object]


@dataclass
class Context:
    """The session's state that hooks need."""

    budget: TimeBudget
    checker: Checker
    serving: bool = False  # Inside a real step, and not a dummy run.
    is_asked: bool = False  # The step has a request that asked for its checks, and pays nothing.

    def run(self, hook: Callable[..., Account | None], *args: object, **kwargs: object) -> None:
        """Run `hook` in real steps only, contain its errors, and charge the account it returns.

        A hook that returns none counts as overhead.
        """
        if not self.serving:
            return
        start = time.perf_counter()
        try:  # Cheaper than `Checker.contained`, and some hooks run in every layer.
            account = hook(*args, **kwargs)
            if not self.is_asked:
                self.budget.spend(account or "overhead", time.perf_counter() - start)
        except Exception as error:
            self.checker.count_error(error)

    def guard(self, hook: Callable[..., Account | None]) -> Callable[..., None]:
        """Wrap `hook`, so that every call goes through `run`."""

        @functools.wraps(hook)
        def guarded(*args: object, **kwargs: object) -> None:
            self.run(hook, *args, **kwargs)

        return guarded


def turn_of(total: int, at_most: int, turn: int) -> slice:
    """Cut `range(total)` into runs of `at_most`, but at least one, and pick each in turn."""
    size = max(1, at_most)
    num_runs = math.ceil(total / size)
    start = turn % num_runs * size
    return slice(start, min(total, start + size))


def projected_rows(output: LinearOutput) -> Tensor:
    """A linear layer's output as `[tokens, hidden]`."""
    projected = output[0] if isinstance(output, tuple) else output
    return projected.flatten(0, -2)
