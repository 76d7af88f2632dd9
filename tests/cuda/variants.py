"""Sound ways to call attention that vLLM takes only with kernels that need a GPU.

Each is planted like a fault, on an attention layer with the Triton back end.
"""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.model_executor.layers.attention.attention import unified_kv_cache_update

from tests.support.faults import _under


def fused_cache_write(layer):
    """The model writes K and V to the cache itself, and calls `attn(q, None, None)`."""

    def forward(sound, query, key, value):
        by_head = (len(query), layer.num_kv_heads, -1)
        unified_kv_cache_update(key.view(by_head), value.view(by_head), layer.layer_name)
        return sound(query, None, None)

    return _under(layer, "forward", forward)


@contextlib.contextmanager
def flashinfer_metadata(layer):
    """Whatever taps the back end sees FlashInfer's metadata, and Triton's kernel its own."""
    from vllm.v1.attention.backends.flashinfer import FlashInferMetadata

    tapped = layer.impl.forward
    for_triton = []

    def above(module, query, key, value, cache, metadata, **kwargs):
        for_triton.append(metadata)
        names = [field.name for field in dataclasses.fields(FlashInferMetadata) if field.init]
        theirs = FlashInferMetadata(**{name: getattr(metadata, name, None) for name in names})
        return tapped(module, query, key, value, cache, theirs, **kwargs)

    def beneath(sound, module, query, key, value, cache, metadata, **kwargs):
        return sound(module, query, key, value, cache, for_triton.pop(), **kwargs)

    with mock.patch.object(layer.impl, "forward", above), _under(layer.impl, "forward", beneath):
        yield


@contextlib.contextmanager
def scales_per_head(layer):
    """A float8 cache as FlashAttention 3 takes it, with scales for each KV head.

    Triton's kernels take one scale, so here they run once for each KV head.
    """
    group = layer.num_heads // layer.num_kv_heads
    steps = torch.arange(1, layer.num_kv_heads + 1)
    scales = {"_q_scale": 0.03 * steps, "_k_scale": 0.1 / steps, "_v_scale": 0.02 * steps**2}

    def each_head():
        for head in range(layer.num_kv_heads):
            yield head, SimpleNamespace(**{name: x[head] for name, x in scales.items()})

    def update(sound, module, key, value, cache, slots):
        for head, scaled in each_head():
            one = slice(head, head + 1)
            sound(scaled, key[:, one], value[:, one], cache[:, one], slots)

    def forward(sound, module, query, key, value, cache, metadata, output, **kwargs):
        for head, scaled in each_head():
            heads = slice(head * group, (head + 1) * group)
            one = cache[:, head : head + 1]
            sound(scaled, query[:, heads], None, None, one, metadata, output[:, heads], **kwargs)
        return output

    by_group = type(layer.query_quant.group_shape)(-1, group * layer.head_size)
    with (
        mock.patch.dict(layer._buffers, scales),
        mock.patch.object(layer.query_quant, "group_shape", by_group),
        _under(layer.impl, "do_kv_cache_update", update),
        _under(layer.impl, "forward", forward),
    ):
        yield
