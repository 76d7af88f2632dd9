"""Writes what the ranks of an engine would: real attention, really judged, with rows for a diff."""

import itertools

import torch
import torch.nn.functional as F

from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Numbering
from vllm_toy.oracle.op import Case
from vllm_toy.trace.recorder import Recorder
from vllm_toy.trace.schema import Layer, Manifest, Record, RowKey
from vllm_toy.trace.writer import TraceWriter

HEADS = 2  # In each rank.
LENGTH = 12
_clock = itertools.count(1)


def attention(seed, faults):
    """`inputs` is a fault before attention, and `settings` one that the spec shares.

    `coarse` is a float8 cache. With `as_read`, K and V are kept as that holds them.
    """
    generator = torch.Generator().manual_seed(seed)
    query, key, value = 1.5 * torch.randn(3, HEADS, LENGTH, 16, generator=generator)
    if "inputs" in faults:
        value = value.roll(1, 1)
    if "gain" in faults:
        value = 1.1 * value
    scale = 0.5 if {"scale", "settings"} & faults else 0.25
    cache_dtype = "float8_e4m3fn" if "coarse" in faults else None
    read = [x.to(getattr(torch, cache_dtype or "float32")).float() for x in (key, value)]
    output = F.scaled_dot_product_attention(query, *read, is_causal=True, scale=scale)
    if "as_read" in faults:
        key, value = read
    tensors = {"query": query, "key": key, "value": value, "output": output}
    declared = 0.5 if "settings" in faults else 0.25
    spec = AttentionSpec(
        layout="NHD", is_causal=True, query_offset=0, scale=declared, cache_dtype=cache_dtype
    )
    return Case(
        ATTENTION, {name: x.transpose(0, 1) for name, x in tensors.items()}, spec, Numbering()
    )


def launch(folder, faults=None, ranks=1, layers=4, prompts=(0,), rows=range(LENGTH), only=None):
    """Return each rank's recorder. `faults` by layer hit the last rank's last prompt.

    `only` lists the layers that get a check.
    """
    recorders = []
    for rank in range(ranks):
        listed = [
            Layer(
                f"layers.{index}", "decoder", index, HEADS, rank * HEADS, total_heads=ranks * HEADS
            )
            for index in range(layers)
        ]
        settings = {"tensor_parallel_size": ranks}
        manifest = Manifest(
            "model", "cpu", "float32", tuple(listed), rank, {}, settings, next(_clock)
        )
        recorder = Recorder(TraceWriter(folder, manifest, 2**30))
        for (turn, prompt), layer in itertools.product(enumerate(prompts, 1), listed):
            if only is not None and layer.index not in only:
                continue
            is_hit = rank == ranks - 1 and turn == len(prompts)
            planted = (faults or {}).get(layer.index, "") if is_hit else ""
            case = attention(100 * prompt + 10 * rank + layer.index, set(planted.split()))
            finding = case.judge()
            record = Record(
                layer.name, "decoder", "attention", "prefill", finding, rank * HEADS, rank
            )
            keys = {row: RowKey(f"prompt {prompt}", row, "") for row in rows}
            recorder.add(record, case, parity=keys)
        recorder.writer.write_status(recorder.status)
        recorders.append(recorder)
    return recorders
