"""What the scheduler says of each request. Checks rest on this, not on the kernel's arguments."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from vllm_toy.integration.copies import to_host
from vllm_toy.integration.coverage import is_scheduled_ahead, why_positions_unknown
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import Guard, Worker
from vllm_toy.oracle.sampler.records import SamplerSettings, why_not_judged
from vllm_toy.trace.parity import image_key, token_rows
from vllm_toy.trace.schema import RowKey

DecoderPhase = Literal["prefill", "decode"]
_REMEMBERED_IMAGES = 4096
_MAX_ID_LENGTH = 200  # Clients can choose a request's id.
_CHECK_ARGUMENT = "vllm_toy_check"
UNRECORDED_ARGUMENT = "vllm_toy_unrecorded"  # `verify` wants none of this request's activations.


class RejectedDrafts(NamedTuple):
    """How many of one request's draft tokens the sampler rejected in one step."""

    counts: Tensor  # [requests], on the host
    row: int

    def tokens(self) -> int:
        """The count. Read it after a fence, or two steps on, when the scheduler has seen it."""
        return int(self.counts[self.row])


class Rejections:
    """Follows the rejected drafts where the scheduler hears of them late.

    With async scheduling, a step is scheduled as if the one before had accepted all its drafts. The
    sampler's counts are copied without waiting, and settle the positions afterwards.
    """

    def __init__(self) -> None:
        self._latest: dict[str, RejectedDrafts] = {}

    def follow(self, worker: Worker, guard: Guard) -> None:
        """From now on, keep the verdict on each step with drafts, if the scheduler runs ahead."""
        config = worker.vllm_config
        if not is_scheduled_ahead(config) or why_positions_unknown(config):
            return
        note = guard(self.note)

        def sample(
            original: Callable[..., Any], hidden_states: Tensor, batch: Any, *args: Any
        ) -> Any:
            sampled = original(hidden_states, batch, *args)
            if batch.num_draft_tokens:
                note(batch.req_ids, sampled[-1])
            return sampled

        wrap(worker.model_runner, "sample", sample, "hidden_states", "input_batch")

    def note(self, request_ids: list[str], num_rejected: Tensor) -> None:
        """Copy a step's counts. `num_rejected` is `[requests]`."""
        counts = to_host(num_rejected)
        self._latest = {name: RejectedDrafts(counts, row) for row, name in enumerate(request_ids)}

    def take(self) -> dict[str, RejectedDrafts]:
        """Hand over the counts of the step that has just been launched, by request."""
        latest = self._latest
        self._latest = {}
        return latest


class Crop(NamedTuple):
    """One sequence of a vision call: an image, or a tile of one."""

    request: str
    key: str | None  # Only for parity.


class EncoderInput(NamedTuple):
    """An image, a video or a sound. An input without pixels has no crops."""

    identifier: str
    crops: list[Crop]


class Placeholder(NamedTuple):
    """The tokens of a prompt that stand for an image, a video or a sound."""

    offset: int
    grid: tuple[int, int] | None  # Their rows and columns, if they form one grid.
    length: int = 0
    modality: str = "image"
    is_embedded: Tensor | None = None  # [length]: False for markers and line breaks. None: all.

    @property
    def is_visual(self) -> bool:
        return self.modality in ("image", "video")

    def runs(self) -> list[range]:
        """The positions of each unbroken run of its embedded tokens."""
        flags = [True] * self.length if self.is_embedded is None else self.is_embedded.tolist()
        found = []
        start = self.offset
        for is_embedded, run in itertools.groupby(flags):
            stop = start + len(list(run))
            if is_embedded:
                found.append(range(start, stop))
            start = stop
        return found


@dataclass(eq=False)
class RequestState:
    """One request, as the scheduler has described it so far."""

    id: str
    prompt_length: int
    blocks: list[list[int]]  # By KV cache group.
    images: list[EncoderInput]
    tokens: list[int] = field(default_factory=list)  # Only for parity.
    placeholders: list[Placeholder] = field(default_factory=list)
    asks_for_check: bool = False
    is_recorded: bool = True
    uses_lora: bool = False
    has_prompt_embeds: bool = False
    # After a failed step, the runner and the scheduler may disagree on its positions and blocks.
    had_failed_step: bool = False
    sampling: SamplerSettings | None = None  # A pooling request has none.
    why_no_draws: str | None = None  # Why the sampler cannot be judged on its tokens, if so.
    prompt: Sequence[int] = ()  # Token ids. Empty if the prompt came as embeddings.
    output: list[int] = field(default_factory=list)  # Those generated, which a `DrawTap` adds.

    @property
    def label(self) -> str:
        return self.id[:_MAX_ID_LENGTH]


class Segment(NamedTuple):
    """The tokens of one request that a step computes."""

    request: RequestState
    start: int
    length: int
    num_drafts: int = 0  # Its last tokens, which the step may reject.
    # With async scheduling, `start` is too high by the drafts that the step before rejected.
    overshoot: RejectedDrafts | None = None
    # By now the last segment's overshoot is known. These of its positions held rejected drafts.
    stale: range = range(0)

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def phase(self) -> DecoderPhase:
        has_one_known_token = self.length - self.num_drafts == 1
        is_decode = has_one_known_token and self.start >= self.request.prompt_length
        return "decode" if is_decode else "prefill"

    @property
    def may_sample(self) -> bool:
        """Whether the step may give the request a token, which a prompt's early chunks do not."""
        return self.request.sampling is not None and self.end >= self.request.prompt_length

    def after(self, last: "Segment", verdict: RejectedDrafts | None) -> "Segment":
        """This segment, corrected by its request's `last` one and the sampler's verdict on it."""
        excess = last.overshoot.tokens() if last.overshoot else 0
        # A lower start means that the scheduler has heard the verdict already.
        assumes_all_accepted = self.start == last.end - excess
        return self._replace(
            overshoot=verdict if last.num_drafts and assumes_all_accepted else None,
            stale=range(last.start - excess, last.start),
        )

    def parity_rows(self) -> dict[int, RowKey]:
        """The rows that parity mode keeps, with keys that match across machines."""
        request = self.request
        images = [crop.key for image in request.images for crop in image.crops]
        known = range(self.start, min(self.end, len(request.tokens)))
        return token_rows(request.tokens, request.prompt_length, images, known)


def _pixels(feature: Any) -> list[Tensor]:
    """An image's crops, or nothing if the scheduler left its data out."""
    for name in ("pixel_values", "pixel_values_videos", "images"):
        if feature.data is not None and name in feature.data:
            pixels = feature.data[name].data
            is_one_crop = isinstance(pixels, Tensor) and pixels.ndim < 4
            return [pixels] if is_one_crop else list(pixels)
    return []


def _grid(feature: Any) -> tuple[int, int] | None:
    if feature.data is None or "image_grid_thw" not in feature.data:
        return None
    length = feature.mm_position.length
    *_, height, width = feature.data["image_grid_thw"].data.flatten().tolist()
    merge = max(1, math.isqrt(height * width // length))  # Patches to a token, on each side.
    rows = height // merge
    columns = width // merge
    return (rows, columns) if rows * columns == length else None


def placeholder_of(feature: Any) -> Placeholder:
    place = feature.mm_position
    return Placeholder(place.offset, _grid(feature), place.length, feature.modality, place.is_embed)


def _has_flag(sampling_params: Any, name: str) -> bool:
    """Whether the client's `vllm_xargs` set this flag. A pooling request has none."""
    extra_args = getattr(sampling_params, "extra_args", None) or {}
    return extra_args.get(name) in (True, "1", "true", "True")


def _why_no_draws(params: Any, has_prompt_embeds: bool) -> str | None:
    if has_prompt_embeds and params.repetition_penalty != 1:
        return "their repetition penalty needs the prompt's ids, and it came as embeddings"
    return why_not_judged(params)


class Requests:
    """The requests that a worker holds, and what the step under way computes of each."""

    def __init__(self, parity: bool) -> None:
        self.segments: dict[str, Segment] = {}
        self.images: list[EncoderInput] = []  # Those that this step is to encode, in order.
        self.ended: set[str] = set()  # Finished, aborted or preempted since the last step.
        self.is_step_abandoned = False
        self.rejections = Rejections()
        self._parity = parity
        self._last_segments: dict[str, Segment] = {}
        self._requests: dict[str, RequestState] = {}
        self._image_keys: collections.OrderedDict[str, list[str]] = collections.OrderedDict()

    def __len__(self) -> int:
        return len(self._requests)

    def __getitem__(self, request_id: str) -> RequestState:
        return self._requests[request_id]

    @property
    def checkable(self) -> dict[str, Segment]:
        """The step's segments, without those of requests that were in a failed step."""
        return {name: x for name, x in self.segments.items() if not x.request.had_failed_step}

    def abandon_step(self) -> None:
        """Note that the step under way raised, or will never be finished."""
        self.is_step_abandoned = True
        for segment in self.segments.values():
            segment.request.had_failed_step = True

    def update(self, scheduled: Any) -> None:
        """Follow one `SchedulerOutput`."""
        self.is_step_abandoned = False
        self.segments = {}
        self.images = []
        self.ended = {*scheduled.finished_req_ids, *(scheduled.preempted_req_ids or ())}
        for request_id in scheduled.finished_req_ids:
            self._requests.pop(request_id, None)
        starts = {}
        for new in scheduled.scheduled_new_reqs:
            self._requests[new.req_id] = self._admit(new)
            starts[new.req_id] = new.num_computed_tokens
            self.ended.add(new.req_id)  # The id may have been in use.
        cached = scheduled.scheduled_cached_reqs
        self._add_blocks(cached)
        starts.update(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        drafts = scheduled.scheduled_spec_decode_tokens
        self._follow_drafts(
            Segment(self._requests[name], starts[name], length, len(drafts.get(name, ())))
            for name, length in scheduled.num_scheduled_tokens.items()
        )
        for request_id, indices in scheduled.scheduled_encoder_inputs.items():
            images = self._requests[request_id].images
            self.images += [images[index] for index in indices]

    def _follow_drafts(self, scheduled: Iterable[Segment]) -> None:
        """Set `segments`, each with what its request's earlier steps rejected."""
        for name in self.ended:
            self._last_segments.pop(name, None)
        verdicts = self.rejections.take()
        for segment in scheduled:
            name = segment.request.id
            last = self._last_segments.pop(name, None)
            self.segments[name] = segment.after(last, verdicts.get(name)) if last else segment
        for name, segment in self.segments.items():
            if segment.num_drafts or segment.overshoot:
                self._last_segments[name] = segment

    def _add_blocks(self, cached: Any) -> None:
        resumed = getattr(cached, "resumed_req_ids", ())
        for request_id, new_blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            request = self._requests[request_id]
            if request_id in resumed:
                request.blocks = [[] for _ in request.blocks]
                request.had_failed_step = False
                if request_id in cached.all_token_ids:
                    request.output = cached.all_token_ids[request_id][request.prompt_length :]
            for table, added in zip(request.blocks, new_blocks or (), strict=False):
                table.extend(added)

    def _admit(self, new: Any) -> RequestState:
        prompt = new.prompt_embeds if new.prompt_token_ids is None else new.prompt_token_ids
        # From vLLM 0.36 on, a worker is not sent the embeddings of a cached prefix.
        num_cut = getattr(new, "prompt_embeds_offset", 0) if new.prompt_token_ids is None else 0
        blocks = [list(table) for table in new.block_ids]
        request = RequestState(
            new.req_id,
            num_cut + len(prompt),
            blocks,
            images=[],
            asks_for_check=_has_flag(new.sampling_params, _CHECK_ARGUMENT),
            is_recorded=not _has_flag(new.sampling_params, UNRECORDED_ARGUMENT),
            uses_lora=new.lora_request is not None,
            has_prompt_embeds=new.prompt_embeds is not None,
        )
        if new.sampling_params is not None:
            request.sampling = SamplerSettings.of(new.sampling_params)
            request.why_no_draws = _why_no_draws(new.sampling_params, request.has_prompt_embeds)
            request.prompt = new.prompt_token_ids or ()
            # After a preemption, the V2 runner gets the request anew, with its tokens so far.
            request.output = list((new.prefill_token_ids or ())[request.prompt_length :])
        for feature in new.mm_features:
            crops = [Crop(request.label, key) for key in self._keys(feature)]
            request.images.append(EncoderInput(feature.identifier, crops))
            request.placeholders.append(placeholder_of(feature))
        if self._parity and new.prompt_token_ids is not None:
            request.tokens = list(getattr(new, "prefill_token_ids", None) or new.prompt_token_ids)
        return request

    def _keys(self, feature: Any) -> list[str] | list[None]:
        pixels = _pixels(feature)
        if not self._parity:
            return [None] * len(pixels)
        # An image inside a cached prefix comes without its pixels, but has come before.
        remembered = self._image_keys.pop(feature.identifier, None)
        keys = remembered or [image_key(crop) for crop in pixels]
        self._image_keys[feature.identifier] = keys
        if len(self._image_keys) > _REMEMBERED_IMAGES:
            self._image_keys.popitem(last=False)
        return keys
