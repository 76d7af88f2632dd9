"""Faults to plant in one layer of a running model. Each is a context manager of that layer."""

import contextlib
import dataclasses
from unittest import mock

import torch

from vllm_toy.host import paged


def _under(owner, name, faulty):
    """Patch the class for this instance alone, so that the fault lies beneath any tap."""
    sound = getattr(type(owner), name)

    def dispatch(self, *args, **kwargs):
        if self is not owner:
            return sound(self, *args, **kwargs)
        return faulty(lambda *a, **k: sound(self, *a, **k), *args, **kwargs)

    return mock.patch.object(type(owner), name, dispatch)


def _kernel(change):
    """`change(run, query, metadata, output)` stands in for a decoder layer's kernel."""

    def plant(layer):
        def forward(sound, module, query, key, value, cache, metadata, output, **kwargs):
            def run(query=query, **fields):
                changed = dataclasses.replace(metadata, plans={}, **fields)
                return sound(module, query, key, value, cache, changed, output, **kwargs)

            change(run, query, metadata, output)
            return output

        return _under(layer.impl, "forward", forward)

    return plant


def _setting(name, change):
    return lambda layer: mock.patch.object(layer.impl, name, change(getattr(layer.impl, name)))


@_kernel
def block_table(run, query, metadata, output):
    table = metadata.block_table
    run(block_table=torch.arange(table.shape[1]).expand_as(table))


@_kernel
def causal_dropped(run, query, metadata, output):
    plan = paged.plan

    def all_visible(*args):
        return [
            dataclasses.replace(piece, visible=torch.ones_like(piece.visible))
            for piece in plan(*args)
        ]

    with mock.patch.object(paged, "plan", all_visible):
        run()


def head_order(layer):
    group = layer.num_heads // layer.num_kv_heads
    # Query head h reads KV head h % kv_heads.
    order = torch.arange(layer.num_heads).view(group, -1).T.flatten()

    def tiled(run, query, metadata, output):
        run(query[:, order])
        output[:, order] = output.clone()

    return _kernel(tiled)(layer)


@_kernel
def last_row_unwritten(run, query, metadata, output):
    run()
    output[-1] = 0


def in_decode(fault):
    """`fault` in steps of one token, and no other."""

    def plant(layer):
        def forward(sound, query, *args, **kwargs):
            with fault(layer) if len(query) == 1 else contextlib.nullcontext():
                return sound(query, *args, **kwargs)

        return _under(layer, "forward", forward)

    return plant


def lost_write(layer):
    def update(sound, module, key, value, cache, slots):
        sound(module, key, value, cache, slots.where(slots % 8 != 5, -1))

    return _under(layer.impl, "do_kv_cache_update", update)


def overwritten_slot(layer):
    def update(sound, module, key, value, cache, slots):
        sound(module, key, value, cache, slots)
        if (
            len(slots) == 1 and slots[0] % cache.shape[2]
        ):  # A decode step also hits the slot before.
            sound(module, key, value, cache, slots - 1)

    return _under(layer.impl, "do_kv_cache_update", update)


def decoder_pairing(attention):
    """`attention` is the layer's parent. Its rotary module serves every layer."""

    def forward(sound, *args, **kwargs):
        with mock.patch.object(
            attention.rotary_emb, "is_neox_style", not attention.rotary_emb.is_neox_style
        ):
            return sound(*args, **kwargs)

    return _under(attention, "forward", forward)


def built_with_wrong_theta(attention):
    """`attention` is the layer's parent. It gets a rotary layer that is right by its own lights."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import get_rope
    from vllm.platforms import current_platform

    sound = attention.rotary_emb
    table = next(sound.buffers())
    parameters = {"rope_theta": sound.base / 10}
    is_neox_style = getattr(sound, "is_neox_style", True)
    with set_current_vllm_config(VllmConfig()):
        layer = get_rope(sound.head_size, 2048, is_neox_style, parameters, table.dtype)
    if current_platform.is_cuda():
        layer._forward_method = layer.forward_cuda  # The one kernel that the CUDA bed imitates.
    return mock.patch.dict(attention._modules, rotary_emb=layer.to(table.device))


def sections_interleaved(rotary):
    return mock.patch.object(rotary, "mrope_interleaved", True)


def sections_reversed(rotary):
    return mock.patch.object(rotary, "mrope_section", rotary.mrope_section[::-1])


def positions_halved(rotary):
    """On the Transformers back end, under any scaling."""
    return _under(rotary, "forward", lambda sound, x, position_ids: sound(x, position_ids / 2))


def frequencies_halved(rotary):
    """On the Transformers back end, where one module makes the table for all layers."""
    return mock.patch.dict(rotary._buffers, inv_freq=rotary.inv_freq / 2)


def image_boundary(attention):
    return _under(
        attention.attn, "forward", lambda sound, q, k, v, images: sound(q, k, v, [len(q)])
    )


def vision_pairing(attention):
    return mock.patch.object(attention, "interleaved", not attention.interleaved)


def vision_table_zeroed(attention):
    def forward(sound, x, cos_sin, images):
        cos, sin = cos_sin.chunk(2, dim=-1)
        return sound(x, torch.cat([torch.ones_like(cos), torch.zeros_like(sin)], dim=-1), images)

    return _under(attention, "forward", forward)


@contextlib.contextmanager
def rows_and_columns_swapped(tower):
    def cos_sin(sound, grid):
        return sound(grid[::-1])

    with _under(tower, "_cos_sin", cos_sin):
        yield


scale = _setting("scale", lambda scale: scale * 1.05)
window_dropped = _setting("sliding_window", lambda window: None)
window_off_by_one = _setting("sliding_window", lambda window: window + 1)
softcap_dropped = _setting("logits_soft_cap", lambda cap: None)
sinks_dropped = _setting("sinks", lambda sinks: None)
alibi_dropped = _setting("alibi_slopes", lambda slopes: None)
scale_in_decode = in_decode(scale)
head_order_in_decode = in_decode(head_order)
block_table_in_decode = in_decode(block_table)


def weights_off(mlp):
    """As if a quarter of the channels had never loaded."""

    return mlp.register_forward_hook(
        lambda module, args, x: x.index_fill(-1, torch.arange(0, x.shape[-1], 4), 0)
    )
