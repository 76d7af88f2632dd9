"""The messages between a worker and the reference's process. Nothing is pickled."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import TypeVar

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from vllm_toy.oracle.finding import Finding
from vllm_toy.reference.layout import EngineModules
from vllm_toy.reference.source import Formats, Source
from vllm_toy.trace.parts import ListedPart

Message = TypeVar("Message")


@dataclass(frozen=True)
class ReferenceSetup:
    """What the process needs to build its reference.

    One without an `engine` may come first. It gets no reply, and only has the weights read early.
    """

    source: Source
    formats: Formats
    max_memory: int
    engine: EngineModules | None = None
    # By depth, what the model told its attention kernel.
    scales: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class JudgeRequest:
    """Asks for a pass over the tokens whose tensors come with the message."""

    called: list[str]
    kept: list[int]  # The tokens whose outputs the answer brings back, under the parts' names.


@dataclass(frozen=True)
class WrongPart:
    """A part that failed, and the places in the batch of the tokens that show it."""

    part: str
    finding: Finding
    tokens: list[int]


@dataclass(frozen=True)
class JudgeReply:
    """The reply to a `ReferenceSetup` or a `JudgeRequest`."""

    refusal: str | None = None  # Why there is no reference. The process then ends.
    is_own_error: bool = False  # The refusal is our fault, and not the model's.
    parts: tuple[ListedPart, ...] = ()
    notes: tuple[str, ...] = ()
    ratios: tuple[float | None, ...] = ()
    rows: tuple[int, ...] = ()
    wrong: tuple[WrongPart, ...] = ()
    num_tied: int = 0
    num_hidden: int = 0
    logit_error: float | None = None
    # By part: the experts that these tokens were routed to, and how many there are.
    experts: dict[str, tuple[list[int], int]] = field(default_factory=dict)


def send(connection: Connection, message: object, tensors: Mapping[str, Tensor]) -> None:
    """Send a message with its tensors.

    A sample has hundreds of small ones in a few shapes, and safetensors takes about 0.1 ms for
    each. So those that are alike travel as one stack.
    """
    alike = defaultdict(list)
    for name, x in tensors.items():
        alike[x.dtype, x.shape].append(name)
    stacks = {names[0]: torch.stack([tensors[x] for x in names]) for names in alike.values()}
    connection.send_bytes(msgspec.msgpack.encode(message))
    connection.send_bytes(msgspec.msgpack.encode(list(alike.values())))
    connection.send_bytes(safetensors.torch.save(stacks))


def receive(connection: Connection, kind: type[Message]) -> tuple[Message, dict[str, Tensor]]:
    message = msgspec.msgpack.decode(connection.recv_bytes(), type=kind)
    alike = msgspec.msgpack.decode(connection.recv_bytes(), type=list[list[str]])
    stacks = safetensors.torch.load(connection.recv_bytes())
    tensors: dict[str, Tensor] = {}
    for names in alike:
        tensors.update(zip(names, stacks[names[0]].unbind(), strict=True))
    return message, tensors
