"""Writes an evaluation in shadow mode's trace format, with the same keys for `vllm-toy diff`."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.op import Case
from vllm_toy.trace.recorder import Recorder
from vllm_toy.trace.schema import Kind, Layer, Manifest, Record
from vllm_toy.trace.versions import installed_versions
from vllm_toy.trace.writer import TraceWriter
from vllm_toy.workbench.evaluation import UNRECOGNISED, AttentionNode, Evaluation
from vllm_toy.workbench.rows import Prompt

if TYPE_CHECKING:
    from transformers import BatchFeature, PreTrainedModel

_MAX_BYTES = 2**32


def _layer(node: AttentionNode, kind: Kind) -> Layer:
    notes = node.warnings
    if node.origin is not None:
        notes += (str(node.origin),)
    if node.case is None:
        return Layer(node.module, kind, 0, unchecked=UNRECOGNISED, notes=notes)
    num_heads = node.case.tensors["query"].shape[1]
    return Layer(node.module, kind, 0, num_heads, notes=notes)


def _layers(evaluation: Evaluation, prompt: Prompt) -> tuple[Layer, ...]:
    """One for each module, as its first call shows it."""
    layers: dict[str, Layer] = {}
    for node in evaluation.nodes:
        layers.setdefault(node.module, _layer(node, prompt.kind_of(node.module)))
    for module, reason in evaluation.unchecked:
        layers[module] = Layer(module, prompt.kind_of(module), 0, unchecked=reason)
    by_kind: dict[Kind, list[Layer]] = defaultdict(list)
    for module in ("", *evaluation.modules):
        if module in layers:
            by_kind[layers[module].kind].append(layers[module])
    return tuple(layer for alike in by_kind.values() for layer in _numbered(alike))


def _numbered(layers: list[Layer]) -> list[Layer]:
    """By their blocks' numbers, as shadow mode does, if those tell the checked layers apart."""
    numbers = [[part for part in layer.name.split(".") if part.isdecimal()] for layer in layers]
    indices = list(range(len(layers)))
    if all(len(found) == 1 for found in numbers):
        depths = [int(found[0]) for found in numbers]
        checked = [x for x, layer in zip(depths, layers, strict=True) if not layer.unchecked]
        if len(set(checked)) == len(checked):
            indices = depths
    pairs = zip(layers, indices, strict=True)
    return [dataclasses.replace(layer, index=index) for layer, index in pairs]


def _mask_of_entry(mask: Tensor | None, batch: int) -> Tensor | None:
    if mask is None:
        return None
    if mask.ndim == 4:
        mask = mask[0 if len(mask) == 1 else batch]
    return mask.cpu()


def _entry(
    whole: Case[AttentionSpec], batch: int, extras: Mapping[str, Tensor]
) -> Case[AttentionSpec]:
    """One batch entry, as `[N, H, D]` on the host."""
    tensors = {name: x[batch].transpose(0, 1).cpu() for name, x in whole.tensors.items()}
    sinks = whole.spec.sinks
    spec = dataclasses.replace(
        whole.spec,
        layout="NHD",
        query_offset=0,
        attn_mask=_mask_of_entry(whole.spec.attn_mask, batch),
        sinks=None if sinks is None else sinks.cpu(),
    )
    return dataclasses.replace(whole, tensors={**tensors, **extras}, spec=spec)


def _record(recorder: Recorder, node: AttentionNode, prompt: Prompt) -> None:
    """One record for each batch entry."""
    if node.case is None:
        return
    query, key = node.case.pick("query", "key")
    batch_size, _, length, _ = query.shape
    is_self_attention = key.shape[2] == length
    kind = prompt.kind_of(node.module)
    extras = {}
    if kind == "vision" and prompt.grids:
        extras["grids"] = torch.tensor(prompt.grids)
    for batch in range(batch_size):
        case = _entry(node.case, batch, extras)
        finding = node.finding if batch_size == 1 else case.judge()
        finding = dataclasses.replace(finding, not_exercised=node.finding.not_exercised)
        if node.origin is not None:
            finding = dataclasses.replace(finding, evidence=(*finding.evidence, str(node.origin)))
        record = Record(
            layer=node.module,
            kind=kind,
            stage=case.op.name,
            phase="vision" if kind == "vision" else "prefill",
            finding=finding,
        )
        row_keys = prompt.row_keys(kind, batch, length) if is_self_attention else None
        recorder.add(record, case, keep=True, parity=row_keys)


def write_trace(
    folder: str, name: str, model: "PreTrainedModel", inputs: "BatchFeature", evaluation: Evaluation
) -> str:
    """Return the run's directory."""
    prompt = Prompt(inputs, model.config)
    manifest = Manifest(
        model=name,
        device=f"{model.device.type} (transformers)",
        dtype=str(model.dtype).removeprefix("torch."),
        layers=_layers(evaluation, prompt),
        versions=installed_versions(),
        settings={"attn_implementation": model.config._attn_implementation},
        started=time.time(),
    )
    recorder = Recorder(TraceWriter(folder, manifest, _MAX_BYTES))
    for node in evaluation.nodes:
        _record(recorder, node, prompt)
    recorder.writer.write_status(recorder.status)
    return str(recorder.writer.path)
