"""Supplies the `torch.ops._C` ops that vLLM's standalone CPU runner calls."""

import functools
from collections.abc import Callable

import torch
from vllm import _cpu_ops

from vllm_toy.host import batch_ops, sampling_ops
from vllm_toy.integration.patching import require

# Each op, with the arguments that it writes to.
_OPS: dict[Callable[..., object], list[str]] = {
    batch_ops.gather_block_table: ["output"],
    batch_ops.compute_slot_mapping: ["slot_mapping"],
    batch_ops.prepare_prefill_inputs: ["input_ids", "next_prefill_tokens"],
    batch_ops.prepare_pos_seq_lens: ["positions", "seq_lens"],
    batch_ops.prepare_mrope_positions: ["positions"],
    batch_ops.combine_sampled_and_draft_tokens: ["input_ids"],
    batch_ops.get_prompt_logprobs_token_ids: [],
    batch_ops.post_update: ["num_computed", "last_sampled", "bin_counts", "tokens", "total_len"],
    sampling_ops.apply_logit_bias: ["logits"],
    sampling_ops.gumbel_sample: [],
}


@functools.cache  # The registrations last as long as the library object.
def register() -> torch.library.Library:
    library = torch.library.Library("_C", "FRAGMENT")
    for function, written in _OPS.items():
        name = f"{function.__name__}_cpu"
        require(_cpu_ops, name)
        library.define(name + torch.library.infer_schema(function, mutates_args=written))
        library.impl(name, function, "CPU")
    return library
