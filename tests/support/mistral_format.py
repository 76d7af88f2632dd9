"""Variants of the demo's Pixtral, with the settings of Mistral's released checkpoints."""

import json

import torch
from safetensors.torch import load_file, save_file

from vllm_toy.demo.inputs import WIDTH

_YARN = {"original_max_position_embeddings": 32, "factor": 16, "beta": 32, "alpha": 1}
TEXT_ONLY = {"vision_encoder": None}
WINDOWS = {"sliding_window": [None, 8]}
MINISTRAL_3 = {
    "tied_embeddings": True,
    "max_position_embeddings": 512,
    "yarn": _YARN | {"apply_scale": False},
    "llama_4_scaling": {"original_max_position_embeddings": 32, "beta": 0.1},
    "q_lora_rank": None,
}
MERGER = {
    "mm_projector_id": "patch_merge",
    "spatial_merge_size": 2,
    "add_pre_mm_projector_layer_norm": True,
}


def write_variant(folder, pixtral, params=None, tower=None, vocab_size=None):
    """`pixtral` is the demo's folder. A small `vocab_size` is quick, and too small for text."""
    folder.mkdir(parents=True, exist_ok=True)
    stored = json.loads((pixtral / "params.json").read_text())
    stored["vision_encoder"] |= tower or {}
    stored |= params or {}
    stored["vocab_size"] = vocab_size or stored["vocab_size"]
    weights = load_file(pixtral / "consolidated.safetensors")
    for name in ("tok_embeddings.weight", "output.weight"):
        weights[name] = weights[name][:vocab_size]
    if stored.get("tied_embeddings"):
        weights["tok_embeddings.weight"] = weights.pop("output.weight")
    if stored["vision_encoder"] is None:
        weights = {name: x for name, x in weights.items() if not name.startswith("vision_")}
    else:
        weights |= _projector_weights(stored["vision_encoder"])
    (folder / "params.json").write_text(json.dumps(stored))
    save_file(weights, folder / "consolidated.safetensors")
    _write_tokenizer(folder / "tekken.json", pixtral / "tekken.json", tower or {})
    return folder


def _projector_weights(tower):
    generator = torch.Generator().manual_seed(1)
    weights = {}
    if tower["adapter_bias"]:
        for name in ("w_in", "w_out"):
            weights[f"vision_language_adapter.{name}.bias"] = torch.randn(
                WIDTH, generator=generator
            )
    if tower.get("mm_projector_id"):
        merging = torch.randn(WIDTH, 4 * WIDTH, generator=generator) * (4 * WIDTH) ** -0.5
        weights["patch_merger.merging_layer.weight"] = merging
        weights["pre_mm_projector_norm.weight"] = 1 + 0.1 * torch.randn(WIDTH, generator=generator)
    return {name: x.bfloat16() for name, x in weights.items()}


def _write_tokenizer(path, original, tower):
    if "spatial_merge_size" not in tower:
        path.symlink_to(original)
        return
    tokenizer = json.loads(original.read_bytes())
    tokenizer["image"]["spatial_merge_size"] = tower["spatial_merge_size"]
    path.write_text(json.dumps(tokenizer))
