"""One forward pass of the reference, which waits for each layer's and each expert's weights."""

import contextvars
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import greenlet
from torch import Tensor

from vllm_toy.reference.layout import Point
from vllm_toy.reference.noise import Noise


class Attending(NamedTuple):
    """The arguments that the attention function is about to get."""

    query: Tensor  # [B, H, L, D], after RoPE
    key: Tensor  # [B, kv_heads, S, D]
    value: Tensor  # [B, kv_heads, S, Dv]
    mask: Tensor | None
    options: Mapping[str, object]


class Attended(NamedTuple):
    """A finished call of the attention function."""

    query: Tensor  # [B, H, L, D], after RoPE
    key: Tensor
    value: Tensor
    output: Tensor  # [B, L, H, D]
    mask: Tensor | None
    options: Mapping[str, object]  # Such as `scaling`, as transformers names them.


class Finished(Exception):
    """Ends a run early. An observer raises it when it has seen all that it needs."""


class Observer:
    """Sees a run's tensors, and may replace them. Its own arithmetic gets no noise."""

    def visit(self, point: Point, x: Tensor) -> None:
        """See the tensor at `point`, `[..., width]`. The run goes on with any change in place."""

    def padded(self, is_real: Tensor | None) -> None:
        """Hear which frames of an audio tower's next layer are no padding: `[sounds, frames]`."""

    def supplied(self, call: Attending) -> Tensor | None:
        """Return attention's result, `[B, L, H, D]`, if it is not to be computed."""
        return None

    def attending(self, call: Attending) -> Attending:
        """Return the arguments that attention gets in place of these."""
        return call

    def attended(self, call: Attended) -> None:
        """See a call of attention, with its result."""


@dataclass(eq=False)
class Run:
    """The inputs, the noise and the state of one forward pass."""

    inputs: Mapping[str, Tensor]  # For the model's `forward`, with a batch of one.
    scored: Tensor  # [n]: the positions whose logits are wanted
    noise: Noise
    observer: Observer
    skipped: frozenset[str] = frozenset()  # Layers that pass their input on.
    in_decoder: bool = False
    calls: Counter[str] = field(default_factory=Counter)  # So far, by module.
    route_again: Callable[[], None] | None = None  # From a router's call until its experts'.

    def next_turn(self, module: str) -> int:
        """Count a call of the module at this path, and return how many came before it."""
        self.calls[module] += 1
        return self.calls[module] - 1


# Each greenlet has a context of its own.
CURRENT: contextvars.ContextVar[Run] = contextvars.ContextVar("run")


def current_run() -> Run:
    return CURRENT.get()


class Expert(NamedTuple):
    """An expert that a run waits for. They are served in ascending order."""

    number: int
    module: str


AFTER_EXPERTS = Expert(sys.maxsize, "")  # Where runs meet again, to go on in their order.


class Pass(greenlet.greenlet):
    """A run that advances together with others."""


def wait_for(place: str | Expert) -> None:
    """Let the other runs go on until it is the turn of this layer, by its path, or this expert."""
    current = greenlet.getcurrent()
    if isinstance(current, Pass):  # A module may also be called by itself.
        current.parent.switch(place)
