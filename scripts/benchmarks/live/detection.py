"""Plants a fault in one layer of a serving engine, and counts tokens until it is reported."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from scripts.benchmarks.live.load import Load
from scripts.benchmarks.whole_model.faults import Site
from vllm_toy.results.summary import summarise
from vllm_toy.trace.reader import load_trace

Fault = Callable[[Load, int], AbstractContextManager[object]]


def _layer(load: Load, depth: int) -> Any:
    return load.worker.get_model().get_submodule(f"model.layers.{depth}")


def decode_scale(factor: float, every: int = 1) -> Fault:
    """In the decode rows of one request in `every`. It lies beneath shadow mode's taps."""

    def plant(load: Load, depth: int) -> AbstractContextManager[object]:
        tap = load.session._discovery.decoder[depth]
        kernel = type(tap.module.impl)
        sound = kernel.forward
        first = max(int(name.partition("-")[0]) for name in load.session.requests.segments)
        remainder = (first + 1) % every

        def forward(impl: Any, layer: Any, query: Any, *args: Any, **kwargs: Any) -> Any:
            if impl is tap.module.impl:
                query = query.clone()
                for name, segment in load.session.requests.segments.items():
                    is_hit = int(name.partition("-")[0]) % every == remainder
                    if is_hit and segment.phase == "decode":
                        query[tap.runner.placement(segment).offset] *= factor
            return sound(impl, layer, query, *args, **kwargs)

        return mock.patch.object(kernel, "forward", forward)

    return plant


def mlp_gain(factor: float) -> Fault:
    """Through its weights, which compiled code reads too."""

    @contextlib.contextmanager
    def plant(load: Load, depth: int) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            site = Site(_layer(load, depth).mlp, undo, lambda: False)
            site.change_matrix(site.inside("down_proj"), lambda weight: weight * factor)
            yield

    return plant


def in_attention(load: Load, fault: Fault, depth: int, limit: int) -> int | None:
    load.serve_for(load.chance.uniform(0.5, 2))
    while load.session.checker._queue:  # The last trial's findings must not count for this one.
        load.step()
    found = load.status.verdicts.get("bug", 0)
    with fault(load, depth):
        return load.tokens_until(lambda: load.status.verdicts.get("bug", 0) > found, limit)


def in_a_part(load: Load, fault: Fault, depth: int, limit: int, pass_cost: float) -> int | None:
    """It begins at a random point between two passes, without the last diagnosis's debt."""
    sender = load.session.model_check.sender
    while not sender.is_free:
        load.step()
    sender._sampled.clear()
    load.session._context.budget._credit["model"] = -load.chance.random() * pass_cost
    found = load.status.part_verdicts.get("bug", 0)
    with fault(load, depth):
        return load.tokens_until(lambda: load.status.part_verdicts.get("bug", 0) > found, limit)


def blamed_parts(load: Load) -> set[str]:
    return {x.name for x in summarise(load_trace(load.trace)).parts if x.verdict == "bug"}
