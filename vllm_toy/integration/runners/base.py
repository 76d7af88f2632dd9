"""What shadow mode asks of a model runner.

A request is found through the runner's own list of requests and the scheduler's lengths. The
attention metadata is under test, and is read only to be compared with those.
"""

import abc
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.attention import cache_groups
from vllm_toy.integration.caches import Cache, layout_for
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.protocols import DecoderAttention, Guard
from vllm_toy.integration.requests import EncoderInput, Requests, Segment

OnImages = Callable[[list[EncoderInput]], None]


class Placement(NamedTuple):
    batch_row: int
    offset: int  # Of the segment's first token, among the call's flattened tokens.


class SlotReading(NamedTuple):
    """Slots that a kernel may have read for one request, and what it would mean if it did."""

    slots: Tensor
    evidence: tuple[str, ...] = ()


def slots_of(blocks: Tensor, block_size: int, length: int) -> Tensor:
    """The slots, `[length]`, of the first tokens in `blocks`, `[n]`."""
    needed = blocks[: math.ceil(length / block_size)].long()
    offsets = torch.arange(block_size, device=blocks.device)
    return (needed[:, None] * block_size + offsets).flatten()[:length]


class Runner(abc.ABC):
    def __init__(self, model_runner: Any, requests: Requests) -> None:
        self._runner = model_runner
        self._requests = requests
        self._groups = cache_groups(model_runner)
        # By request: those in the call under way.
        self._placements: dict[str, Placement] = {}
        # Those that some call of this step held. None until the runner has prepared its calls.
        self._arrived: set[str] | None = None

    @classmethod
    @abc.abstractmethod
    def fits(cls, model_runner: object) -> bool:
        """Whether this class knows how `model_runner` lays out its calls."""

    @abc.abstractmethod
    def follow_calls(self, guard: Guard) -> None:
        """From now on, keep track of the requests in each call."""

    @abc.abstractmethod
    def follow_images(self, guard: Guard, on_images: OnImages) -> None:
        """From now on, tell `on_images` what the encoder is about to get, in order."""

    def begin_step(self, scheduler_output: Any) -> None:  # noqa: B027
        """Called once the requests have followed the scheduler."""

    def placement(self, segment: Segment) -> Placement | None:
        """Where the segment is in the call under way, if it is there."""
        return self._placements.get(segment.request.id)

    def end_step(self) -> list[Segment]:
        """Return the segments that were scheduled, and that no call of a finished step held."""
        arrived = self._arrived
        self._arrived = None
        self._placements = {}
        if arrived is None:
            return []
        return [
            segment for name, segment in self._requests.checkable.items() if name not in arrived
        ]

    def last_token(self, segment: Segment) -> int:
        """The id of the token that a decode segment feeds in."""
        return self._runner.requests[segment.request.id].get_token_id(segment.start)

    def copy_token_ids(self, tokens: slice) -> Tensor:
        """The ids of these flattened tokens of the call under way. Read them after a `fence`."""
        return to_host(self._token_ids()[tokens])

    @abc.abstractmethod
    def _token_ids(self) -> Tensor:
        """`[tokens]`, on the device."""

    def logits_row(self, segment: Segment) -> int | None:
        """The row of the call's logits for the segment's last token, if nothing is drafted."""
        placement = self.placement(segment)
        return None if placement is None else placement.batch_row

    @property
    def stalls_for_metadata(self) -> bool:
        """Whether `listing` and `readings` would make a step wait that otherwise does not."""
        return False

    def block_size(self, layer: DecoderAttention) -> int:
        return self._groups[layer.layer_name].block_size

    def _blocks(self, segment: Segment, layer: DecoderAttention) -> list[int]:
        return segment.request.blocks[self._groups[layer.layer_name].number]

    def scheduled_slots(self, segment: Segment, layer: DecoderAttention) -> Tensor:
        """Where the scheduler put the request's tokens, up to the segment's end."""
        blocks = torch.tensor(self._blocks(segment, layer))
        return slots_of(blocks, self.block_size(layer), segment.end)

    def cache_layout(self, layer: DecoderAttention) -> type[Cache] | None:
        """None if we cannot read this layer's cache."""
        return layout_for(layer)

    @abc.abstractmethod
    def slot_mapping(self, layer: DecoderAttention, metadata: Any) -> Tensor | None:
        """Where the call is told to write each of its flattened tokens."""

    @abc.abstractmethod
    def readings(
        self,
        segment: Segment,
        layer: DecoderAttention,
        metadata: Any,
        kernel_block_size: int | None,
    ) -> Iterator[SlotReading]:
        """Where the kernel may have read the request's history, one slot for each position.

        The likeliest comes first.
        """

    def listing(
        self, segment: Segment, layer: DecoderAttention, metadata: Any
    ) -> SlotReading | None:
        """The slots that a decode kernel is told to attend to, if they are not the right ones."""
        return None
