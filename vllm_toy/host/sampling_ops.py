"""Sampling for vLLM's standalone CPU runner.

`logits` is `[rows, vocab]`, and `slots`, `[rows]`, indexes the per-request tables.
"""

import numpy as np
import torch
from torch import Tensor


def apply_logit_bias(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biased: Tensor,
    biased_ids: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    may_stop_if_stuck: Tensor,
    stop_ids: Tensor,
    any_may_stop_if_stuck: bool,
) -> None:
    """Apply `allowed_token_ids`, then `logit_bias`, then `min_tokens`."""
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        allowed = allowed_ids[slot, : num_allowed[slot]]
        if len(allowed):
            kept = row[allowed]
            row.fill_(-torch.inf)
            row[allowed] = kept
        biased = biased_ids[slot, : num_biased[slot]]
        row[biased] += biases[slot, : len(biased)]
        if position + 1 < min_lens[slot]:
            stops = stop_ids[slot, : num_stops[slot]]
            kept = row[stops]
            row[stops] = -torch.inf
            # A finished grammar allows nothing but a stop token.
            if may_stop_if_stuck[slot] and row.isneginf().all():
                row[stops] = kept


def gumbel_sample(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draw one token per row; temperature 0 is greedy.

    The noise depends on the request's seed and position alone, so neither batching nor
    preemption changes what a seeded request samples.
    """
    sampled = torch.from_numpy(logits.float().numpy().argmax(-1))  # Torch's is not vectorised.
    for row in temperatures[slots].nonzero().flatten().tolist():
        slot = int(slots[row])
        stream = np.random.default_rng([int(seeds[slot]) % 2**64, int(positions[row])])
        scores = logits[row].double() / (temperatures[slot] if apply_temperature else 1)
        noise = torch.from_numpy(stream.gumbel(size=len(scores)))
        sampled[row] = (scores + noise).argmax()
    return sampled
