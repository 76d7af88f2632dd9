"""Faults for vLLM's Triton and Flex back ends. Each is a context manager of an attention layer."""

import dataclasses
from unittest import mock

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backends.flex_attention import physical_to_logical_mapping

from tests.support import faults as host_faults

# These touch only what every back end has.
scale = host_faults.scale
lost_write = host_faults.lost_write
overwritten_slot = host_faults.overwritten_slot
sinks_dropped = host_faults.sinks_dropped
alibi_dropped = host_faults.alibi_dropped


def kernel(change):
    """`change(run, query, metadata, output)` stands in for a layer's kernel, beneath any tap."""

    def plant(layer):
        def forward(sound, module, query, key, value, cache, metadata, output, **kwargs):
            def run(query=query, metadata=metadata):
                sound(module, query, key, value, cache, metadata, output, **kwargs)

            change(run, query, metadata, output)
            return output

        return host_faults._under(layer.impl, "forward", forward)

    return plant


def _is_flex(layer):
    return layer.attn_backend.get_name() == "FLEX_ATTENTION"


def window_dropped(layer):
    return mock.patch.object(layer.impl, "sliding_window", None if _is_flex(layer) else (-1, -1))


def window_off_by_one(layer):
    window = layer.impl.sliding_window
    wider = window + 1 if _is_flex(layer) else (window[0] + 1, window[1])
    return mock.patch.object(layer.impl, "sliding_window", wider)


def softcap_dropped(layer):
    return mock.patch.object(layer.impl, "logits_soft_cap", 0)


def _with_table(metadata, table):
    if not hasattr(metadata, "physical_to_logical"):
        return dataclasses.replace(metadata, block_table=table)
    # FlexAttention reads through the table's inverse, and through a block mask made from both.
    lengths = metadata.seq_lens[: len(table)]
    inverse = physical_to_logical_mapping(table, lengths, metadata.block_size, metadata.num_blocks)
    return dataclasses.replace(
        metadata, block_table=table, physical_to_logical=inverse, block_mask=None
    )


@kernel
def block_table_ignored(run, query, metadata, output):
    rows, columns = metadata.block_table.shape
    in_order = torch.arange(columns, dtype=torch.int32).repeat(rows, 1)
    run(metadata=_with_table(metadata, in_order))


@kernel
def block_table_of_first_row(run, query, metadata, output):
    table = metadata.block_table
    run(metadata=_with_table(metadata, table[0].repeat(len(table), 1)))


@kernel
def last_row_unwritten(run, query, metadata, output):
    run()
    output[metadata.num_actual_tokens - 1] = 0


def slots_shifted(layer):
    """The runner's `slot_mapping` is one too high, within each block."""

    def forward(sound, *args, **kwargs):
        mappings = get_forward_context().slot_mapping
        slots = mappings[layer.layer_name]
        shifted = slots - slots % 16 + (slots + 1) % 16
        with mock.patch.dict(mappings, {layer.layer_name: shifted}):
            return sound(*args, **kwargs)

    return host_faults._under(layer, "forward", forward)


def never_called(layer):
    return host_faults._under(layer, "forward", lambda sound, query, key, value: query * 0)


def last_token_left_out(layer):
    """The call lacks the step's last token. The kernel, which would overrun, does not run."""

    def forward(sound, query, key, value):
        with (
            kernel(lambda run, query, metadata, output: output.zero_())(layer),
            mock.patch.object(layer.impl, "do_kv_cache_update"),
        ):
            sound(query[:-1], key[:-1], value[:-1])
        return query * 0

    return host_faults._under(layer, "forward", forward)


def head_order(layer):
    """Query head h reads KV head h % kv_heads."""
    order = torch.arange(layer.num_heads).view(-1, layer.num_kv_heads).T.flatten()

    @kernel
    def tiled(run, query, metadata, output):
        run(query=query[:, order])
        output[:, order] = output.clone()

    return tiled(layer)


def scale_by_half(layer):
    return mock.patch.object(layer.impl, "scale", layer.impl.scale * 1.5)


window_dropped_in_decode = host_faults.in_decode(window_dropped)
head_order_in_decode = host_faults.in_decode(head_order)
scale_by_half_in_decode = host_faults.in_decode(scale_by_half)
