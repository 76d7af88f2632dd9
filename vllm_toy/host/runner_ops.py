"""The `torch.ops._C` ops that vLLM's standalone CPU runner calls, for its batches and sampling.

Request state lives in tables with one row per request slot. `slots`, `[requests]`, gives the slot
of each request in the batch, and `starts`, `[requests + 1]`, where its tokens begin. In the
sampling ops, `logits` is `[rows, vocab]` and `slots` has an entry for each row.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from vllm import _cpu_ops

from vllm_toy.integration.patching import require


def _tokens(slots: Tensor, starts: Tensor, num_computed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the request slot and the position of every token in the batch, each `[tokens]`."""
    request = torch.repeat_interleave(starts[: len(slots) + 1].diff())
    slot = slots[request]
    return slot, torch.arange(len(request)) - starts[request] + num_computed[slot]


def gather_block_table(
    block_table: Tensor, output: Tensor, slots: Tensor, num_blocks: Tensor, num_rows: int
) -> None:
    counts = num_blocks[slots]
    width = int(counts.max())
    # Past its count, a row still holds the blocks of the slot's previous request.
    is_own = torch.arange(width) < counts[:, None]
    output[: len(slots), :width] = block_table[slots, :width] * is_own
    output[len(slots) : num_rows] = 0


def compute_slot_mapping(
    block_table: Tensor,
    slot_mapping: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    pad_slot_id: int,
) -> None:
    slot_mapping.fill_(pad_slot_id)
    if enabled:
        slot = slots.repeat_interleave(starts[: len(slots) + 1].diff())
        position = positions[: len(slot)]
        block = block_table[slot, position // block_size].long()
        slot_mapping[: len(slot)] = block * block_size + position % block_size


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    slots: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_len: Tensor,
    num_computed: Tensor,
) -> None:
    # `tokens` also holds what was sampled, so decoding requests get their right input too.
    slot, position = _tokens(slots, starts, num_computed)
    input_ids[: len(slot)] = tokens[slot, position]
    following = num_computed[slots] + starts.diff()
    upcoming = tokens[slots, following.clamp(max=tokens.shape[1] - 1)]
    next_prefill_tokens[0, slots] = upcoming * (following < prefill_len[slots])


def prepare_pos_seq_lens(
    slots: Tensor, starts: Tensor, num_computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    _, position = _tokens(slots, starts, num_computed)
    positions[: len(position)] = position
    seq_lens[: len(slots)] = num_computed[slots] + starts.diff()
    seq_lens[len(slots) :] = 0


def prepare_mrope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    slots: Tensor,
    starts: Tensor,
    prefill_len: Tensor,
    num_computed: Tensor,
) -> None:
    """`positions` is `[axes, tokens]` and `prefill_positions` `[slots * axes, max_len]`."""
    slot, position = _tokens(slots, starts, num_computed)
    stored = prefill_positions.unflatten(0, (-1, len(positions)))[slot, :, position].T
    continued = position + prefill_delta[slot]
    positions[:, : len(slot)] = torch.where(position < prefill_len[slot], stored, continued)


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_tokens: int,
) -> Tensor:
    """Feed each decoding request its last token, and return the rows that need logits.

    There are no drafts: speculative decoding is refused at start-up.
    """
    last_rows = starts[1:].long() - 1
    decoding = seq_lens > prefill_len[slots]
    input_ids[last_rows[decoding]] = last_sampled[slots[decoding], 0].to(input_ids.dtype)
    return last_rows


def get_prompt_logprobs_token_ids(
    num_tokens: int, starts: Tensor, slots: Tensor, num_computed: Tensor, tokens: Tensor
) -> Tensor:
    """Return the token that follows each one in the batch."""
    slot, position = _tokens(slots, starts, num_computed)
    return tokens[slot, (position + 1).clamp(max=tokens.shape[1] - 1)].long()


def post_update(
    slots: Tensor,
    num_computed: Tensor,
    last_sampled: Tensor,
    bin_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    total_len: Tensor,
) -> None:
    """Record a step. A request has sampled one token, or none in the middle of its prefill."""
    has_sampled = num_sampled > 0
    slot = slots[has_sampled]
    token = sampled[has_sampled, 0]
    last_sampled[slot, 0] = token
    # A request's final token can fall past the table. Nothing reads it.
    fits = total_len[slot] < tokens.shape[1]
    tokens[slot[fits], total_len[slot[fits]]] = token[fits].to(tokens.dtype)
    total_len[slot] += 1
    if bin_counts is not None:
        bin_counts[slot, token] += 1
    num_scheduled = 0 if starts is None else starts.diff()
    num_computed[slots] += num_scheduled - num_rejected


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


# Each op, with the arguments that it writes to.
_OPS: dict[Callable[..., object], list[str]] = {
    gather_block_table: ["output"],
    compute_slot_mapping: ["slot_mapping"],
    prepare_prefill_inputs: ["input_ids", "next_prefill_tokens"],
    prepare_pos_seq_lens: ["positions", "seq_lens"],
    prepare_mrope_positions: ["positions"],
    combine_sampled_and_draft_tokens: ["input_ids"],
    get_prompt_logprobs_token_ids: [],
    post_update: ["num_computed", "last_sampled", "bin_counts", "tokens", "total_len"],
    apply_logit_bias: ["logits"],
    gumbel_sample: [],
}


@functools.cache  # The registrations last as long as the library object.
def register() -> torch.library.Library:
    """Define each op under the name that vLLM calls, and fail if vLLM no longer has it."""
    library = torch.library.Library("_C", "FRAGMENT")
    for function, written in _OPS.items():
        name = f"{function.__name__}_cpu"
        require(_cpu_ops, name)
        library.define(name + torch.library.infer_schema(function, mutates_args=written))
        library.impl(name, function, "CPU")
    return library
