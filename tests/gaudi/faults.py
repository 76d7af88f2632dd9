"""Faults to plant in a running vllm-gaudi: context managers of the runner and a module.

Those in the metadata reach every layer, as a fault in the runner would, and ignore the module.
"""

import contextlib
import operator
from unittest import mock

import torch
from habana_frameworks.bed import compiler
from vllm.v1.outputs import ModelRunnerOutput


def scale(runner, layer):
    return mock.patch.object(layer.impl, "scale", layer.impl.scale * 1.25)


def cached_values(runner, layer):
    """Every fourth slot of the V cache receives the wrong sign."""

    def corrupt(module, args):
        value, cache, slots = args
        return torch.where(slots[:, None, None] % 4 == 1, -value, value), cache, slots

    return layer.impl.v_cache.register_forward_pre_hook(corrupt)


def mask(runner, layer):
    """Prefill sees later tokens too. Only for a prompt without cached context."""

    def unmask(module, args):
        query, key, value, _, dropout, _, scale, mode, recompute, lengths, side = args
        is_real = torch.arange(key.shape[2], device=key.device) < lengths[:, None]
        visible = is_real[:, None, None]
        return query, key, value, visible, dropout, False, scale, mode, recompute, None, side

    return layer.impl.fused_scaled_dot_product_attention.register_forward_pre_hook(unmask)


def vision_pairing(runner, attention):
    return mock.patch.object(attention, "interleaved", not attention.interleaved)


def first_chunk_skipped(runner, module):
    """The model does not run on a chunk that starts a prompt. Its logits would go unused."""
    sound = runner._execute_model_generic

    def execute(token_ids, positions, metadata, *args, **kwargs):
        if not metadata.is_prompt or metadata.context_lens_tensor.any():
            return sound(token_ids, positions, metadata, *args, **kwargs)
        width = runner.model_config.get_hidden_size()
        blank = token_ids.new_zeros(*token_ids.shape, width, dtype=torch.bfloat16)
        with mock.patch.object(runner.model, "forward", return_value=blank):
            return sound(token_ids, positions, metadata, *args, **kwargs)

    return mock.patch.object(runner, "_execute_model_generic", execute)


def step_raises(runner, module):
    """The step raises before the decoder runs. Token 5 replaces its result, to keep serving."""
    sound = runner.sample_tokens

    def sample_tokens(*args, **kwargs):
        names = list(runner.input_batch.req_ids)
        raising = mock.patch.object(runner, "_execute_model_generic", side_effect=MemoryError)
        with raising, contextlib.suppress(MemoryError):
            return sound(*args, **kwargs)
        rows = {name: row for row, name in enumerate(names)}
        return ModelRunnerOutput(names, rows, sampled_token_ids=[[5] for _ in names])

    return mock.patch.object(runner, "sample_tokens", sample_tokens)


def _in_metadata(field, phase, change):
    """`change(tensor, runner)` gives the field's value, before masks are derived from it."""

    def plant(runner, module):
        processor = runner.model.metadata_processor
        sound = processor.process_metadata

        def process(metadata, *args):
            if metadata.is_prompt == (phase == "prefill"):
                wrong = change(getattr(metadata, field), runner)
                metadata = metadata._replace(**{field: wrong})
            return sound(metadata, *args)

        return mock.patch.object(processor, "process_metadata", process)

    return plant


def _first_block_replaced(blocks, runner):
    wrong = blocks.clone()
    wrong[0] = runner._PAD_BLOCK_ID - 1  # Taken last, so it belongs to no request.
    return wrong


def _newest_key_left_out(usage, runner):
    is_last_block = (usage > 1) & (usage < runner.block_size)
    return torch.where(is_last_block, usage - 1, usage)


def _next_slot(slots, runner):
    is_real = (slots >= 0) & (slots < runner._PAD_SLOT_ID)
    return torch.where(is_real, slots + 1, slots)


def _no_slot(slots, runner):
    return torch.full_like(slots, -1)


block_list = _in_metadata("block_list", "decode", _first_block_replaced)
block_usage = _in_metadata("block_usage", "decode", _newest_key_left_out)
prefill_slots_shifted = _in_metadata("slot_mapping", "prefill", _next_slot)
decode_slots_shifted = _in_metadata("slot_mapping", "decode", _next_slot)
prefill_slots_dropped = _in_metadata("slot_mapping", "prefill", _no_slot)
decode_slots_dropped = _in_metadata("slot_mapping", "decode", _no_slot)


def rope_scaling_dropped(runner, layer):
    """The rotary layer, which all layers share, has the table of plain RoPE."""
    rotary = runner.get_model().get_submodule("model.layers.0.self_attn.rotary_emb")
    table = rotary.cos_sin_cache
    frequencies = rotary.base ** -(torch.arange(0, rotary.rotary_dim, 2) / rotary.rotary_dim)
    angles = torch.arange(len(table))[:, None] * frequencies
    plain = torch.cat([angles.cos(), angles.sin()], dim=-1).to(table.dtype).to(table.device)
    return mock.patch.dict(rotary._buffers, cos_sin_cache=plain)


@contextlib.contextmanager
def miscompiled_scale(runner, layer):
    """In compiled decode alone, queries are scaled by too much. All layers share that code."""
    is_decode = lambda graph: "block_groups" in graph.code  # noqa: E731
    modules = [graph.module for graph in compiler.graphs if is_decode(graph)]
    sound = {
        node: node.args
        for module in modules
        for node in module.graph.nodes
        if node.target is operator.mul and any(x == layer.impl.scale for x in node.args)
    }
    assert sound

    def set_arguments(arguments):
        for node, args in arguments.items():
            node.args = args
        for module in modules:
            module.recompile()

    set_arguments(
        {node: tuple(1.5 * x if isinstance(x, float) else x for x in node.args) for node in sound}
    )
    try:
        yield
    finally:
        set_arguments(sound)


def miscompiled_scale_of(layer):
    return miscompiled_scale(None, layer)
