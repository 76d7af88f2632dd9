"""Saves an evaluation as a trace, with the row keys that `vllm-toy diff` matches."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.spec import Grid
from vllm_toy.reference.quirks import quirks_of
from vllm_toy.trace.parity import image_key, image_rows, token_rows
from vllm_toy.trace.recorder import Recorder
from vllm_toy.trace.schema import Kind, Layer, Manifest, Record, RowKey, installed_versions
from vllm_toy.trace.writer import TraceWriter
from vllm_toy.workbench.evaluation import UNRECOGNISED, AttentionNode, Evaluation

if TYPE_CHECKING:
    from transformers import BatchFeature, PretrainedConfig


def write_trace(
    folder: str, name: str, model: "PreTrainedModel", inputs: "BatchFeature", evaluation: Evaluation
) -> str:
    """Write a run under `folder` for the model called `name`, and return its directory."""
    prompt = _PromptRows(inputs, model.config)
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


class _PromptRows:
    """Says which token or patch of the prompt each row of an attention call stands for."""

    def __init__(self, inputs: "BatchFeature", config: "PretrainedConfig") -> None:
        self.grids: list[Grid] = []  # Only for a tower that packs its images.
        self._tokens = inputs["input_ids"][0].tolist() if "input_ids" in inputs else []
        crops = _crops(inputs.get("pixel_values"))
        vision = getattr(config, "vision_config", config)
        if crops and quirks_of(getattr(vision, "model_type", None)).packs_images:
            # The processor pads images to one size, and the tower packs them without that padding.
            sizes = torch.as_tensor(inputs["image_sizes"]).tolist()
            padded = crops
            crops = []
            for crop, (height, width) in zip(padded, sizes, strict=True):
                crops.append(crop[:, :height, :width])
                self.grids.append((height // vision.patch_size, width // vision.patch_size))
        self._image_keys = [image_key(crop) for crop in crops]

    def kind_of(self, module: str) -> Kind:
        is_in_tower = "vision" in module or "visual" in module
        return "vision" if is_in_tower or not self._tokens else "decoder"

    def row_keys(self, kind: Kind, batch: int, length: int) -> dict[int, RowKey]:
        """The keys of one batch entry's `length` rows. Empty if they are not the prompt's."""
        if kind == "decoder":
            return self._token_rows(length)
        if self.grids:
            return self._packed_rows(length)
        if batch >= len(self._image_keys):
            return {}
        return image_rows([(self._image_keys[batch], length)])

    def _token_rows(self, length: int) -> dict[int, RowKey]:
        if length != len(self._tokens):
            return {}
        return token_rows(self._tokens, length, self._image_keys, range(length))

    def _packed_rows(self, length: int) -> dict[int, RowKey]:
        lengths = [rows * columns for rows, columns in self.grids]
        if sum(lengths) != length:
            return {}
        return image_rows(zip(self._image_keys, lengths, strict=True))


if TYPE_CHECKING:
    from transformers import BatchFeature, PreTrainedModel

_MAX_BYTES = 2**32


def _crops(pixels: Tensor | None) -> list[Tensor]:
    """Split into `[channels, height, width]` crops. Patches that are already cut stay as one."""
    if pixels is None:
        return []
    if pixels.ndim < 4:
        return [pixels]
    return list(pixels.flatten(0, -4))


def _layers(evaluation: Evaluation, prompt: _PromptRows) -> tuple[Layer, ...]:
    """The manifest's layers: one for each module, as its first call shows it."""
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


def _layer(node: AttentionNode, kind: Kind) -> Layer:
    notes = node.warnings
    if node.origin is not None:
        notes += (str(node.origin),)
    if node.case is None:
        return Layer(node.module, kind, 0, unchecked=UNRECOGNISED, notes=notes)
    num_heads = node.case.tensors["query"].shape[1]
    return Layer(node.module, kind, 0, num_heads, notes=notes)


def _numbered(layers: list[Layer]) -> list[Layer]:
    """Index layers by block number, as shadow mode does, or in order if numbers repeat."""
    numbers = [[part for part in layer.name.split(".") if part.isdecimal()] for layer in layers]
    indices = list(range(len(layers)))
    if all(len(found) == 1 for found in numbers):
        depths = [int(found[0]) for found in numbers]
        checked = [x for x, layer in zip(depths, layers, strict=True) if not layer.unchecked]
        if len(set(checked)) == len(checked):
            indices = depths
    pairs = zip(layers, indices, strict=True)
    return [dataclasses.replace(layer, index=index) for layer, index in pairs]


def _record(recorder: Recorder, node: AttentionNode, prompt: _PromptRows) -> None:
    """Add a record for each batch entry of an attention call."""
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


def _entry(
    whole: Case[AttentionSpec], batch: int, extras: Mapping[str, Tensor]
) -> Case[AttentionSpec]:
    """One batch entry of a case, as `[N, H, D]` on the host."""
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


def _mask_of_entry(mask: Tensor | None, batch: int) -> Tensor | None:
    if mask is None:
        return None
    if mask.ndim == 4:
        mask = mask[0 if len(mask) == 1 else batch]
    return mask.cpu()
