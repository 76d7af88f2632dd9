"""Findings about where a step's tokens went: into no call, or into the wrong cache slots."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.integration.caches import KV
from vllm_toy.oracle.finding import Finding, Location, Verdict
from vllm_toy.oracle.pattern import spans


def _bug(causes: tuple[str, ...], evidence: str, heads: range, position: int) -> Finding:
    """No budget excuses these, so the ratio is infinite."""
    return Finding(
        Verdict.BUG,
        causes,
        budget_ratio=math.inf,
        worst=Location(0, heads.start, position),
        evidence=(evidence,),
        head_ratios=(math.inf,) * len(heads),
    )


def tokens_dropped(positions: range, heads: range) -> Finding:
    evidence = (
        f"The scheduler gave the step this request's positions {spans(positions)}, "
        "and no call of attention held them."
    )
    return _bug(("tokens_dropped",), evidence, heads, positions.start)


@dataclass(frozen=True)
class SlotMapping:
    """The slots of a segment's tokens, each `[tokens]`."""

    start: int  # The position of the first.
    scheduled: Tensor
    told: Tensor  # From the call's `slot_mapping`.

    def check(self, heads: range) -> Finding | None:
        wrong = (self.told != self.scheduled).nonzero().flatten()
        if not len(wrong):
            return None
        first = int(wrong[0])
        evidence = (
            f"The slot_mapping is wrong at positions {spans((wrong + self.start).tolist())}: "
            f"it sends position {self.start + first} to slot {int(self.told[first])}, "
            f"and the scheduler gave it slot {int(self.scheduled[first])}."
        )
        return _bug(("wrong_slot",), evidence, heads, self.start + first)


def _differs(stored: Tensor, received: Tensor) -> Tensor:
    """`[tokens]`, from two `[tokens, kv_heads, D]`."""
    is_same = torch.isclose(stored, received, rtol=0, atol=0, equal_nan=True)
    return ~is_same.flatten(1).all(dim=1)


@dataclass(frozen=True)
class CacheWrite:
    """Some new tokens' K and V, and what their scheduled slots held after the call."""

    start: int  # The position of the first.
    received: KV
    stored: KV

    def check(self, heads: range) -> Finding | None:
        lacks_key = _differs(self.stored.key, self.received.key)
        lacks_value = _differs(self.stored.value, self.received.value)
        wrong = (lacks_key | lacks_value).nonzero().flatten()
        positions = (wrong + self.start).tolist()
        if not positions:
            return None
        evidence = (
            f"After the call, the cache lacks the K and V of positions {spans(positions)}. "
            "The write was lost, or followed a wrong slot_mapping."
        )
        return _bug(("kv_history", "wrong_slot"), evidence, heads, positions[0])
