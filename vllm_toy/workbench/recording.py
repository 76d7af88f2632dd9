"""Writes an evaluation in shadow mode's trace format, with the same keys for `vllm-toy diff`."""

import dataclasses
import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from vllm_toy.oracle.finding import Numbering
from vllm_toy.trace.cases import Case
from vllm_toy.trace.parity import image_key, image_rows, token_rows
from vllm_toy.trace.recorder import Recorder, installed_versions
from vllm_toy.trace.schema import Kind, Layer, Manifest, Record, RowKey
from vllm_toy.trace.writer import TraceWriter
from vllm_toy.workbench.evaluation import UNRECOGNISED, AttentionNode, Evaluation

_MAX_BYTES = 2**32


class _Inputs:
    """What the rows of each attention call stand for."""

    def __init__(self, inputs: dict[str, Any], config: Any) -> None:
        self.tokens = inputs["input_ids"][0].tolist() if "input_ids" in inputs else []
        pixels = inputs.get("pixel_values")
        crops = (
            [] if pixels is None else list(pixels.flatten(0, -4)) if pixels.ndim >= 4 else [pixels]
        )
        self.grids = []
        if (
            getattr(vision := getattr(config, "vision_config", config), "model_type", "")
            == "pixtral"
        ):
            # The processor pads images to one size, and the tower packs them without that padding.
            sizes = torch.as_tensor(inputs["image_sizes"]).tolist() if crops else []
            crops = [
                crop[:, :height, :width] for crop, (height, width) in zip(crops, sizes, strict=True)
            ]
            self.grids = [
                (height // vision.patch_size, width // vision.patch_size) for height, width in sizes
            ]
        self.keys = [image_key(crop) for crop in crops]

    def kind(self, node: AttentionNode) -> Kind:
        return (
            "vision"
            if not self.tokens or "vision" in node.module or "visual" in node.module
            else "decoder"
        )

    def parity(self, kind: Kind, batch: int, length: int) -> dict[int, RowKey]:
        if kind == "decoder":
            return (
                token_rows(self.tokens, length, self.keys, range(length))
                if length == len(self.tokens)
                else {}
            )
        if self.grids:
            lengths = [rows * columns for rows, columns in self.grids]
            return (
                image_rows(zip(self.keys, lengths, strict=True)) if sum(lengths) == length else {}
            )
        return image_rows([(key, length) for key in self.keys[batch : batch + 1]])


def _case(node: AttentionNode, batch: int, extras: dict[str, Tensor]) -> Case:
    """One batch entry, as `[N, H, D]`."""
    tensors = {name: x[batch].transpose(0, 1) for name, x in node.tensors.items()} | extras
    spec: dict[str, Any] = {"layout": "NHD", "query_offset": 0}
    for name, x in node.spec.items():
        if not isinstance(x, Tensor):
            spec[name] = x
        else:
            tensors[name] = x[min(batch, len(x) - 1)] if name == "attn_mask" and x.ndim == 4 else x
    return Case("attention", {name: x.cpu() for name, x in tensors.items()}, spec, Numbering())


def write_trace(
    folder: str, name: str, model: Any, inputs: dict[str, Any], evaluation: Evaluation
) -> str:
    """Return the run's directory."""
    rows, counts, layers = _Inputs(inputs, model.config), Counter[str](), dict[str, Layer]()
    for node in evaluation.nodes:
        if node.module not in layers:
            kind, notes = (
                rows.kind(node),
                (*node.warnings, *([str(node.origin)] if node.origin else [])),
            )
            heads, unchecked = (
                (node.tensors["query"].shape[1], None) if node.tensors else (0, UNRECOGNISED)
            )
            layers[node.module] = Layer(
                node.module, kind, counts[kind], heads, unchecked=unchecked, notes=notes
            )
            counts[kind] += 1
    dtype, settings = (
        str(model.dtype).removeprefix("torch."),
        {"attn_implementation": model.config._attn_implementation},
    )
    manifest = Manifest(
        name,
        f"{model.device.type} (transformers)",
        dtype,
        tuple(layers.values()),
        0,
        installed_versions(),
        settings,
        time.time(),
    )
    recorder = Recorder(TraceWriter(folder, manifest, _MAX_BYTES))
    for node in (node for node in evaluation.nodes if node.tensors):
        kind, (batch_size, _, length, _) = layers[node.module].kind, node.tensors["query"].shape
        for batch in range(batch_size):
            case = _case(
                node,
                batch,
                {"grids": torch.tensor(rows.grids)} if kind == "vision" and rows.grids else {},
            )
            finding = node.finding if batch_size == 1 else case.check()
            if node.origin is not None:
                finding = dataclasses.replace(
                    finding, evidence=(*finding.evidence, str(node.origin))
                )
            record = Record(
                node.module, kind, "attention", "vision" if kind == "vision" else "prefill", finding
            )
            is_self_attention = node.tensors["key"].shape[2] == length
            recorder.add(
                record, case, True, rows.parity(kind, batch, length) if is_self_attention else None
            )
    recorder.writer.write_status(recorder.status)
    return str(recorder.writer.path)
