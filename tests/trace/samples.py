import torch
import torch.nn.functional as F

from tests.support import shadows
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Numbering
from vllm_toy.oracle.op import Case
from vllm_toy.trace.schema import Layer, Record

LAYERS = [Layer(f"layers.{index}", "decoder", index, 4) for index in range(3)]


def case(fault=None, length=24):
    """Causal attention with four heads on two KV heads."""
    query, key, value = (1.5 * torch.randn(heads, length, 16) for heads in (4, 2, 2))
    options = {"is_causal": fault != "causal_dropped", "scale": 0.5 if fault == "scale" else None}
    output = F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
    if fault == "non_finite":
        output[2, 5] = torch.nan
    tensors = {"query": query, "key": key, "value": value, "output": output}
    spec = AttentionSpec(layout="NHD", is_causal=True, query_offset=0)
    return Case(
        ATTENTION, {name: x.transpose(0, 1) for name, x in tensors.items()}, spec, Numbering()
    )


def record(case, layer=0, **more):
    return Record(LAYERS[layer].name, "decoder", "attention", "prefill", case.judge(), **more)


def write(folder, faults=(None, None, "scale"), **options):
    """One check in each layer."""
    recorder = shadows.recorder(folder, LAYERS, **options)
    for layer, fault in enumerate(faults):
        recorder.add(record(sample := case(fault), layer), sample, keep=True)
    recorder.writer.write_status(recorder.status)
    return recorder
