"""Adds a whole model's passes to the runs of `launches.launch`."""

from collections import Counter

import safetensors.torch
import torch

from tests.trace.launches import launch
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.trace.parts import ListedPart, PartFailure, PartList, Pass, Token
from vllm_toy.trace.schema import RowKey
from vllm_toy.trace.writer import Priority

LAYERS = 4
PARTS = (
    ListedPart("embed", "embedding"),
    *(
        ListedPart(f"layers.{index}.{name}", kind, f"layers.{index}")
        for index in range(LAYERS)
        for name, kind in (("norm", "norm"), ("attn", "attention"), ("mlp", "mlp"))
    ),
    ListedPart("logits", "logits"),
)
REQUEST = "cmpl-one-0-0123abcd"


def failure(part, verdict=Verdict.BUG, cause="gain", request=REQUEST):
    evidence = ("Cause: the output is 1.05 times what it should be.",)
    finding = Finding(verdict, (cause,), budget_ratio=7.0, evidence=evidence, rows=2)
    return PartFailure(part, finding, (request,), ("decode",))


def add_pass(recorder, failures=(), requests=(REQUEST, REQUEST), unjudged=(), over=(), **more):
    """Write one pass and count it, as a worker does."""
    failing = {each.part: each.finding for each in failures}
    ratios = [
        None if p.name in unjudged else 7.0 if p.name in (*failing, *over) else 0.25 for p in PARTS
    ]
    tokens = [Token(request, position, "decode") for position, request in enumerate(requests)]
    made = Pass(tuple(tokens), tuple(ratios), tuple(failures), **more)
    status = recorder.status
    verdicts = [
        failing[part.name].verdict if part.name in failing else Verdict.ROUNDING
        for part in PARTS
        if part.name not in unjudged
    ]
    status.part_verdicts = dict(Counter(status.part_verdicts) + Counter(verdicts))
    status.part_skipped = dict(Counter(status.part_skipped) + Counter(made.skipped))
    status.part_tokens += len(tokens)
    status.part_unrecorded += not recorder.writer.add_pass(made, Priority.ROUTINE)
    recorder.writer.write_status(status)


def with_parts(folder, failures=(), method="by_part", notes=(), **options):
    """Return rank 0's recorder, after three passes of two tokens. The last has the failures."""
    recorder = launch(folder, layers=LAYERS, **options)[0]
    recorder.writer.write_parts(PartList(method, PARTS, notes=notes))
    for of_pass in ((), (), failures):
        add_pass(recorder, of_pass)
    return recorder


def add_rows(recorder, positions, gains=None, seen=None, dtype=torch.float32):
    """A pass with rows for a diff. Only position 5 and later have logits.

    `gains` multiply parts' outputs, and `seen` names the parts that have any.
    """
    tensors = {}
    for seed, part in enumerate(PARTS):
        if seen is None or part.name in seen:
            rows = torch.randn(12, 32, generator=torch.Generator().manual_seed(seed))
            if part.name == "logits":
                rows[:5] = torch.nan
            tensors[part.name] = (rows[list(positions)] * (gains or {}).get(part.name, 1)).to(dtype)
    name = recorder.writer.add_file("parity", safetensors.torch.save(tensors), Priority.ROUTINE)
    keys = tuple(RowKey("prompt 0", position, "") for position in positions)
    add_pass(recorder, requests=[REQUEST] * len(keys), parity=name, parity_rows=keys)
