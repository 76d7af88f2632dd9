"""Which request's tokens stand where in a model runner's calls.

A request is found through the runner's own list of requests and the scheduler's lengths. The
attention metadata is under test, and is read only to be compared with those. Each kind of runner is
a subclass of `Runner`, and has a line in `RUNNERS`.
"""

import abc
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.attention import cache_groups
from vllm_toy.integration.caches import Cache, layout_for
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import DecoderAttention, Guard
from vllm_toy.integration.requests import EncoderInput, Requests, Segment

OnImages = Callable[[list[EncoderInput]], None]
_OTHER_BLOCKS = "The metadata's {} names other blocks than the scheduler gave the request."


class Placement(NamedTuple):
    """Where a segment stands in a call."""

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
    """Follows one of vLLM's model runners through its steps."""

    def __init__(self, model_runner: Any, requests: Requests) -> None:
        self._runner = model_runner
        self._requests = requests
        self._groups = cache_groups(model_runner)
        # The requests in the call under way, by id.
        self._placements: dict[str, Placement] = {}
        # The requests that some call of this step held. None until its calls are prepared.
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
        """Begin a step. Call it once `Requests` has followed the scheduler."""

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
        """The token ids of the call under way, `[tokens]`, on the device."""

    def num_rows(self) -> int:
        """How many flattened tokens the call under way has, with its padding."""
        return get_forward_context().batch_descriptor.num_tokens

    def logits_rows(self, num_rows: int) -> dict[str, range]:
        """Each request's rows of the call's logits: one before each draft, and one after the last.

        Empty if the logits, which have `num_rows`, are not laid out as the scheduler implies.
        """
        counts = (self._requests.segments[name].num_drafts + 1 for name in self._placements)
        edges = list(itertools.accumulate(counts, initial=0))
        if edges[-1] != num_rows:
            return {}
        return dict(zip(self._placements, map(range, edges, edges[1:]), strict=True))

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
        """The layout of the layer's cache. None if we cannot read it."""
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


class PackedRunner(Runner):
    """vLLM's own runners: one call per step, with requests end to end in the runner's order."""

    _batch: Any = None  # Only the V2 runner makes one for each step.
    _on_images: OnImages | None = None

    @classmethod
    def fits(cls, model_runner: object) -> bool:
        return type(model_runner).__module__.startswith("vllm.v1.worker.")

    def follow_calls(self, guard: Guard) -> None:
        place = guard(self._place)

        def prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            prepared = original(*args, **kwargs)
            place(prepared)
            return prepared

        is_v2 = hasattr(self._runner, "prepare_inputs")
        wrap(self._runner, "prepare_inputs" if is_v2 else "_prepare_inputs", prepare)

    def _place(self, prepared: Any) -> None:
        self._batch = prepared if hasattr(prepared, "req_ids") else None
        batch = self._batch or self._runner.input_batch
        offset = 0
        for row, request_id in enumerate(batch.req_ids):
            self._placements[request_id] = Placement(row, offset)
            offset += self._requests.segments[request_id].length
        self._arrived = set(self._placements)

    def follow_images(self, guard: Guard, on_images: OnImages) -> None:
        self._on_images = on_images

    def begin_step(self, scheduler_output: Any) -> None:
        images = self._requests.images
        if images and self._on_images is not None:
            # The V2 runner leaves out what it still holds, even if that was scheduled again.
            held = getattr(self._runner.encoder_cache, "encoder_outputs", {})
            kept = held.keys() - set(scheduler_output.free_encoder_mm_hashes)
            self._on_images([image for image in images if image.identifier not in kept])

    def last_token(self, segment: Segment) -> int:
        if self._batch is None:
            return super().last_token(segment)
        offset = self._placements[segment.request.id].offset
        return int(self._batch.input_ids[offset])

    def _token_ids(self) -> Tensor:
        return self._runner.input_ids.gpu if self._batch is None else self._batch.input_ids

    def slot_mapping(self, layer: DecoderAttention, metadata: Any) -> Tensor | None:
        return get_forward_context().slot_mapping.get(layer.layer_name)

    def readings(
        self,
        segment: Segment,
        layer: DecoderAttention,
        metadata: Any,
        kernel_block_size: int | None,
    ) -> Iterator[SlotReading]:
        block_size = kernel_block_size or self.block_size(layer)
        table = getattr(metadata, "block_table", None)
        if table is None:  # FlashInfer keeps its tables inside its planned wrappers.
            yield SlotReading(self.scheduled_slots(segment, layer))
            return
        row = self._placements[segment.request.id].batch_row
        yield SlotReading(slots_of(table[row], block_size, segment.end))
        ignored = "The kernel ignored its block table and read blocks 0, 1, 2, ..."
        yield SlotReading(torch.arange(segment.end), (ignored,))
        for other in dict.fromkeys((0, row - 1, row + 1)):
            if other != row and 0 <= other < len(self._placements):
                mixed_up = f"The kernel used the block table of batch row {other}, not {row}."
                yield SlotReading(slots_of(table[other], block_size, segment.end), (mixed_up,))


class _GaudiCall(NamedTuple):
    token_ids: Tensor  # [rows, width], or [width] in a pooling model. It identifies the call.
    request_ids: Sequence[str]
    sampled_ids: Sequence[str] = ()  # Those that get logits. A prompt's early chunks do not.
    is_decode: bool = False


class GaudiRunner(Runner):
    """vllm-gaudi's runner: a step takes several padded calls, each all prefill or all decode."""

    _calls: Sequence[_GaudiCall] = ()
    _call: _GaudiCall  # The one under way.

    @classmethod
    def fits(cls, model_runner: object) -> bool:
        return hasattr(model_runner, "_resolve_block")

    def follow_calls(self, guard: Guard) -> None:
        runner = self._runner
        note_calls = guard(self._note_pooling if runner.is_pooling_model else self._note_generation)
        enter = guard(self._enter)

        def prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            prepared = original(*args, **kwargs)
            note_calls(prepared)
            return prepared

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            enter(kwargs)
            return original(*args, **kwargs)

        suffix = "_for_pooling" if runner.is_pooling_model else ""
        wrap(runner, f"_prepare_inputs{suffix}", prepare, "scheduler_output")
        wrap(runner.model, "forward", forward)

    def _note_generation(self, prepared: Any) -> None:
        (prefills, dummy_prefills), (decode, dummy_decode) = prepared
        calls = list(
            map(_GaudiCall, prefills.token_ids, prefills.request_ids, prefills.logits_requests)
        )
        if decode.num_decodes:
            request_ids = self._runner.input_batch.req_ids[: decode.num_decodes]
            calls.append(_GaudiCall(decode.token_ids, request_ids, request_ids, is_decode=True))
        # These keep data-parallel ranks in step.
        if dummy_prefills is not None:
            calls += [_GaudiCall(token_ids, ()) for token_ids in dummy_prefills.token_ids]
        if dummy_decode is not None:
            calls.append(_GaudiCall(dummy_decode.token_ids, ()))
        self._calls = calls
        self._arrived = set()

    def _note_pooling(self, prepared: Any) -> None:
        self._calls = [
            _GaudiCall(token_ids, [request_id]) for request_id, token_ids, *_ in prepared
        ]
        self._arrived = set()

    def _enter(self, arguments: dict[str, Any]) -> None:
        self._placements = {}
        for call in self._calls:
            if call.token_ids is arguments["input_ids"]:
                return self._place(call)
        self._arrived = None  # It may hold any request, so none is known to be left out.
        raise UnsupportedError("vllm-gaudi called the model with inputs that it had not prepared")

    def _place(self, call: _GaudiCall) -> None:
        self._call = call
        if self._arrived is not None:
            self._arrived.update(call.request_ids)
        width = call.token_ids.shape[-1]
        is_merged = call.token_ids.numel() == width  # One row holds all requests, end to end.
        if width == 1:  # In decode, each request has as many rows as the one with most drafts.
            lengths = (self._requests.segments[name].length for name in call.request_ids)
            width = max(lengths, default=1)
        offset = 0
        for row, request_id in enumerate(call.request_ids):
            self._placements[request_id] = Placement(row, offset)
            offset += self._requests.segments[request_id].length if is_merged else width

    def _token_ids(self) -> Tensor:
        return self._call.token_ids.flatten()

    def num_rows(self) -> int:
        return self._call.token_ids.numel()

    def logits_rows(self, num_rows: int) -> dict[str, range]:
        rows = {}
        for row, name in enumerate(self._call.sampled_ids if self._placements else ()):
            segment = self._requests.segments[name]
            # Decode has logits for every token, padding too. Prefill lists a request for each row.
            stop = self._placements[name].offset + segment.length
            stop = stop if self._call.is_decode else row + 1
            if segment.num_drafts < stop <= num_rows:
                rows[name] = range(stop - segment.num_drafts - 1, stop)
        return rows

    @property
    def stalls_for_metadata(self) -> bool:
        return not self._runner.model_config.enforce_eager

    def follow_images(self, guard: Guard, on_images: OnImages) -> None:
        @guard
        def announce(request_ids: list[str]) -> None:
            # Whatever was scheduled, it encodes every image of these requests that it lacks.
            held = self._runner.encoder_cache
            images = [image for name in request_ids for image in self._requests[name].images]
            on_images([image for image in images if image.identifier not in held])

        def encode(original: Callable[..., Any], scheduler_output: Any, req_ids: list[str]) -> Any:
            announce(req_ids)
            return original(scheduler_output, req_ids)

        wrap(self._runner, "_execute_mm_encoder", encode, "scheduler_output", "req_ids")

    def _blocks(self, segment: Segment, layer: DecoderAttention) -> list[int]:
        # Defragmenting moves blocks.
        return [self._runner._resolve_block(block) for block in super()._blocks(segment, layer)]

    def cache_layout(self, layer: DecoderAttention) -> type[Cache] | None:
        return None if self._runner.is_pooling_model else super().cache_layout(layer)

    def slot_mapping(self, layer: DecoderAttention, metadata: Any) -> Tensor | None:
        # A pooling model never reads what it writes, and is not given the scheduler's slots.
        return None if self._runner.is_pooling_model else metadata.slot_mapping.flatten()

    def readings(
        self,
        segment: Segment,
        layer: DecoderAttention,
        metadata: Any,
        kernel_block_size: int | None,
    ) -> Iterator[SlotReading]:
        scheduled = self.scheduled_slots(segment, layer)
        has_context = metadata.is_prompt and segment.start and metadata.block_list is not None
        # Gemma 4's window layers get only the last of their blocks.
        if has_context and not _listed_window(layer, metadata):
            # A request with a context has its call to itself.
            context = slots_of(metadata.block_list.cpu(), self.block_size(layer), segment.start)
            slots = torch.cat([context, scheduled[segment.start :]])
            if len(slots) == segment.end and not torch.equal(slots, scheduled):
                yield SlotReading(slots, (_OTHER_BLOCKS.format("block_list"),))
        yield SlotReading(scheduled)

    def listing(
        self, segment: Segment, layer: DecoderAttention, metadata: Any
    ) -> SlotReading | None:
        if metadata.is_prompt or segment.length > 1:
            return None
        window = _listed_window(layer, metadata)
        prefix = "window_" if window else ""
        block_size = self.block_size(layer)
        row = self._placements[segment.request.id].offset
        is_ours = getattr(metadata, f"{prefix}block_groups").cpu() == row
        blocks = getattr(metadata, f"{prefix}block_list").cpu()[is_ours]
        usage = getattr(metadata, f"{prefix}block_usage").cpu()[is_ours]
        is_used = torch.arange(block_size) < usage[:, None].float()
        listed = slots_of(blocks, block_size, is_used.numel())[is_used.flatten()]

        scheduled = self.scheduled_slots(segment, layer)
        visible = scheduled[-window:] if window else scheduled
        if _are_same(listed, visible):
            return None
        last_blocks = scheduled[::block_size][-len(blocks) :] // block_size
        last_slots = scheduled[torch.isin(scheduled // block_size, last_blocks)]
        lacks_blocks = not window and len(last_slots) != segment.end
        if lacks_blocks or not _are_same(blocks, last_blocks):
            evidence = _OTHER_BLOCKS.format(f"{prefix}block_list")
        elif not _are_same(listed, last_slots):
            evidence = (
                f"The metadata's {prefix}block_usage does not match the request's blocks: "
                f"it marks {len(listed)} slots as used, and they hold {len(last_slots)} tokens."
            )
        else:
            evidence = (
                f"vllm-gaudi's decode window is made of whole blocks: the last {len(blocks)} of "
                f"{block_size} slots hold {len(listed)} keys, and the window is {len(visible)}."
            )
        return SlotReading(listed, (evidence,))


def _listed_window(layer: DecoderAttention, metadata: Any) -> int | None:
    """The layer's window, if the metadata lists its blocks apart from the others."""
    if layer.sliding_window and metadata.window_block_list is not None:
        return layer.sliding_window
    return None


def _are_same(numbers: Tensor, others: Tensor) -> bool:
    """Compare in any order, since contiguous paged attention lists blocks by their id."""
    return sorted(numbers.tolist()) == sorted(others.tolist())


# The first that fits is used.
RUNNERS: list[type[Runner]] = [GaudiRunner, PackedRunner]


def runner_for(model_runner: object, requests: Requests) -> Runner | None:
    """Follow `model_runner` with the first of `RUNNERS` that fits. None if none does."""
    if not hasattr(model_runner, "kv_cache_config"):
        return None
    for kind in RUNNERS:
        if kind.fits(model_runner):
            return kind(model_runner, requests)
    return None
