"""Plants a fault in a serving engine, and counts tokens and seconds until it is reported."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from scripts.benchmarks.live.load import Load, Wait
from scripts.benchmarks.whole_model.faults import Site
from vllm_toy.oracle.finding import Verdict
from vllm_toy.results.summary import summarise
from vllm_toy.trace.reader import load_trace

Fault = Callable[[Load, int], AbstractContextManager[object]]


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
            site = Site(load.layers[depth].mlp, undo, lambda: False)
            site.change_matrix(site.inside("down_proj", "c_proj"), lambda weight: weight * factor)
            yield

    return plant


def logits_gain(factor: float) -> Fault:
    def plant(load: Load, depth: int) -> AbstractContextManager[object]:
        processor = load.worker.get_model().logits_processor
        return mock.patch.object(processor, "scale", factor * processor.scale)

    return plant


def in_attention(load: Load, fault: Fault, depth: int, limit: int) -> Wait:
    load.serve_for(load.chance.uniform(0.5, 2))
    while load.session.checker._queue:  # The last trial's findings must not count for this one.
        load.step()
    found = load.status.verdicts.get("bug", 0)
    with fault(load, depth):
        return load.serve_until(lambda: load.status.verdicts.get("bug", 0) > found, limit)


def sound_pass(load: Load) -> float:
    """Have a pass over fresh tokens made at once, and return what the budget paid for it."""
    check = load.session.model_check
    load.serve_until(lambda: check.sender.is_free and not check._is_gathering)
    check.sender._sampled.clear()
    spent = load.budget.spent["model"]
    load.budget._credit["model"] = 1e-6
    load.serve_through_a_pass()
    return load.budget.spent["model"] - spent


def in_a_part(load: Load, fault: Fault, depth: int, part: str, limit: int, phase: float) -> Wait:
    """Wait until `part` is named. `phase` is how much of the time between two passes is left.

    A sound pass comes first, so that the last trial's tokens and debt do not count.
    """
    load.budget._credit["model"] = -phase * sound_pass(load)
    named = load.session.model_check.sender.results._announced
    named.discard((part, Verdict.BUG))
    with fault(load, depth):
        return load.serve_until(lambda: (part, Verdict.BUG) in named, limit)


def blamed_parts(load: Load) -> set[str]:
    return {x.name for x in summarise(load_trace(load.trace)).parts if x.verdict == "bug"}
