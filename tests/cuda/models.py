"""Small checkpoints that are made by altering one of the common ones."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import TEXT, VOCABULARY

DIFFUSION_BLOCK = 4


def _configure(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def _uncapped(folder):
    """Gemma 2 with its window, but without the softcap, which FlexAttention lacks."""
    _configure(folder, attn_logit_softcapping=None)


def _diffusion(folder):
    """Its prompt is causal. It then denoises blocks, whose tokens all see each other."""
    _configure(
        folder,
        model_type="nemotron_labs_diffusion",
        architectures=["NemotronLabsDiffusionModel"],
        block_size=DIFFUSION_BLOCK,
        mask_token_id=VOCABULARY - 1,
    )
    weights = load_file(folder / "model.safetensors")
    weights["diffusion_head.weight"] = weights.pop("lm_head.weight")
    save_file(weights, folder / "model.safetensors")


def _looped(folder):
    """It runs its layers twice a step, and the second time calls `attn(q, None, None)`."""
    _configure(folder, architectures=["IQuestLoopCoderForCausalLM"], loop_window_size=24)
    weights = load_file(folder / "model.safetensors")
    heads = TEXT["num_attention_heads"]
    for layer in range(TEXT["num_hidden_layers"]):
        weights[f"model.gate_projections.{layer}.weight"] = torch.zeros(heads, TEXT["head_dim"])
        weights[f"model.gate_projections.{layer}.bias"] = torch.zeros(heads)
    save_file(weights, folder / "model.safetensors")


# By family: the family that it starts from, and what alters a copy of that.
DERIVED = {
    "uncapped": ("gemma2", _uncapped),
    "diffusion": ("mistral", _diffusion),
    "looped": ("mistral", _looped),
}
