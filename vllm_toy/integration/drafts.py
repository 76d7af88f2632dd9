"""How many of a request's draft tokens each step rejected, where the scheduler hears of it late.

With async scheduling, a step is scheduled as if the one before had accepted all its drafts. The
sampler's count is copied without waiting, and settles the positions afterwards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from vllm_toy.integration.copies import to_host
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import Guard, Worker


class RejectedDrafts(NamedTuple):
    """One request's part in the sampler's verdict on one step."""

    counts: Tensor  # [requests], on the host
    row: int

    def tokens(self) -> int:
        """Call after a fence, or two steps on, when the scheduler has seen that step's output."""
        return int(self.counts[self.row])


def is_scheduled_ahead(config: Any) -> bool:
    return config.speculative_config is not None and bool(config.scheduler_config.async_scheduling)


def why_positions_unknown(config: Any) -> str | None:
    """Why only the device knows where a step's tokens stand, if so."""
    if getattr(config.speculative_config, "enable_adaptive_verification", False):
        return "adaptive verification chooses on the device which drafts a step holds"
    if not is_scheduled_ahead(config):
        return None
    way_out = "--no-async-scheduling exposes them"
    if not getattr(config, "use_v2_model_runner", True):
        return f"vLLM's older model runner keeps the positions of drafts on the device; {way_out}"
    if config.max_concurrent_batches > 2:
        return f"with over two steps in flight, only the device knows drafts' positions; {way_out}"
    return None


class Rejections:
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
        """`num_rejected` is `[requests]`."""
        counts = to_host(num_rejected)
        self._latest = {name: RejectedDrafts(counts, row) for row, name in enumerate(request_ids)}

    def take(self) -> dict[str, RejectedDrafts]:
        """By request, for the step that has just been launched."""
        latest = self._latest
        self._latest = {}
        return latest
