"""What the trace notes of a step besides its checks: its size, its paths, and what it plans."""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.requests import Requests, RequestState, Segment
from vllm_toy.results.audit import lost_to_a_cache
from vllm_toy.results.skipped import Skipped
from vllm_toy.trace.schema import EnginePath, Plan, Record


def paths_on(config: VllmConfig) -> tuple[str, ...]:
    """The engine's paths that a request can take under this configuration."""
    is_on = {
        EnginePath.PREFIX_CACHE: config.cache_config.enable_prefix_caching,
        EnginePath.CHUNKED_PREFILL: config.scheduler_config.enable_chunked_prefill,
        EnginePath.DRAFTS: config.speculative_config,
        EnginePath.PREEMPTION: config.model_config.runner_type == "generate",
    }
    return tuple(path.value for path in EnginePath if is_on[path])


class StepInfo(NamedTuple):
    """What the records of one step need to know of it."""

    segments: Mapping[str, Segment]
    cached: Mapping[
        RequestState, int
    ]  # For each request that hit a cache, the tokens that it found.

    def describe(self, record: Record) -> None:
        """Fill in the record's batch size, its request's length and the paths taken."""
        record.batch = len(self.segments)
        segment = self.segments.get(record.request or "")
        if segment is not None and record.kind == "decoder":
            record.length = segment.end
            record.paths = self._paths(segment)

    def _paths(self, segment: Segment) -> tuple[str, ...]:
        cached = self.cached.get(segment.request, 0)
        prompt_length = segment.request.prompt_length
        is_recomputed = segment.phase == "prefill" and segment.end > prompt_length
        is_taken = {
            EnginePath.PREFIX_CACHE: cached > 0,
            EnginePath.CHUNKED_PREFILL: cached < segment.start < prompt_length,
            EnginePath.DRAFTS: segment.num_drafts > 0,
            EnginePath.PREEMPTION: is_recomputed and not segment.num_drafts,
        }
        return tuple(path.value for path in EnginePath if is_taken[path])


class StepTracker:
    """Follows the steps, and remembers which requests began with a cached prefix."""

    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self._seen: weakref.WeakSet[RequestState] = weakref.WeakSet()
        self._cached: weakref.WeakKeyDictionary[RequestState, int] = weakref.WeakKeyDictionary()
        # The plans of a prompt so far, and None once it has been told of.
        self._prompts: weakref.WeakKeyDictionary[RequestState, Plan | None] = (
            weakref.WeakKeyDictionary()
        )

    def next(self) -> StepInfo:
        """Describe the new step. Call it in every step, once the requests are updated."""
        segments = self._requests.segments
        for name in self._requests.ended & segments.keys():  # New requests count as ended.
            segment = segments[name]
            if segment.start and segment.request not in self._seen:
                self._cached[segment.request] = segment.start
            self._seen.add(segment.request)
        return StepInfo(segments, self._cached)

    def cache_loss(self, segment: Segment, plan: Plan) -> Skipped | None:
        """Add up a request's plans. With its prompt's last, say what came from a cache."""
        request = segment.request
        earlier = self._prompts.get(request, Plan(request.label))
        if earlier is None:
            return None
        is_last = segment.end >= request.prompt_length
        self._prompts[request] = None if is_last else earlier + plan
        return lost_to_a_cache(earlier + plan) if is_last else None

    def plan(self, segment: Segment) -> Plan:
        """What a full check of this segment covers in attention."""
        request = segment.request
        pairs = zip(request.images, request.placeholders, strict=True)
        images = {image.identifier for image, place in pairs if place.is_visual}
        own = {id(image) for image in request.images}
        encoded = {image.identifier for image in self._requests.images if id(image) in own}
        return Plan(
            request=request.label,
            prompt_tokens=request.prompt_length,
            first_position=self._cached.get(request, 0),
            steps=1,
            images=len(images),
            images_encoded=len(encoded & images),
        )
