"""The demo's inputs that need no download: a drawn picture and a generated Pixtral."""

import json
import shutil
from importlib.resources import as_file, files
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch import Tensor

WIDTH = 128
HEADS = 4
KV_HEADS = 2
MLP_WIDTH = 256
VISION_LAYERS = 3
TEXT_LAYERS = 2
# The tokenizer fixes these three.
_VOCABULARY = 131072
_IMAGE_TOKEN = 10
_PATCH_SIZE = 16
# Usual random weights give near-uniform attention, which hides faults in RoPE and masks.
LOGIT_STD = 3.0


def house(width: int = 512, height: int = 384) -> Image.Image:
    """A red house and a tree under the sun."""
    image = Image.new("RGB", (1024, 768), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 560, 1024, 768), fill="forestgreen")
    draw.ellipse((820, 50, 970, 200), fill="gold")
    draw.rectangle((200, 360, 560, 640), fill="firebrick")
    draw.polygon([(160, 360), (380, 170), (600, 360)], fill="dimgray")
    draw.rectangle((340, 490, 420, 640), fill="saddlebrown")
    for left in (230, 450):
        draw.rectangle((left, 410, left + 80, 490), fill="lightcyan", outline="white", width=6)
    draw.rectangle((740, 460, 780, 640), fill="saddlebrown")
    draw.ellipse((660, 290, 860, 500), fill="darkgreen")
    return image.resize((width, height), Image.Resampling.LANCZOS)


def write_pixtral(folder: Path) -> None:
    """Write a small Pixtral in the Mistral format, with random weights and sharp attention."""
    folder.mkdir(parents=True, exist_ok=True)
    vision = {
        "hidden_size": WIDTH,
        "num_channels": 3,
        "image_size": 1024,
        "patch_size": _PATCH_SIZE,
        "intermediate_size": MLP_WIDTH,
        "num_hidden_layers": VISION_LAYERS,
        "num_attention_heads": HEADS,
        "rope_theta": 10000.0,
        "image_token_id": _IMAGE_TOKEN,
        "adapter_bias": False,
    }
    params = {
        "dim": WIDTH,
        "n_layers": TEXT_LAYERS,
        "head_dim": WIDTH // HEADS,
        "hidden_dim": MLP_WIDTH,
        "n_heads": HEADS,
        "n_kv_heads": KV_HEADS,
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "vocab_size": _VOCABULARY,
        "max_position_embeddings": 16384,
        "vision_encoder": vision,
    }
    (folder / "params.json").write_text(json.dumps(params, indent=2))
    save_file(_weights(), folder / "consolidated.safetensors")
    with as_file(files("mistral_common") / "data" / "tekken_240911.json") as tokenizer:
        shutil.copyfile(tokenizer, folder / "tekken.json")


def _weights() -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def linear(outputs: int, *inputs: int, gain: float = 1.0) -> Tensor:
        weight = torch.randn(outputs, *inputs, generator=generator)
        return weight * gain * weight[0].numel() ** -0.5

    def norm() -> Tensor:
        return 1 + 0.1 * torch.randn(WIDTH, generator=generator)

    def block(prefix: str, kv_width: int) -> dict[str, Tensor]:
        parts = {
            "attention.wq": linear(WIDTH, WIDTH, gain=LOGIT_STD**0.5),
            "attention.wk": linear(kv_width, WIDTH, gain=LOGIT_STD**0.5),
            "attention.wv": linear(kv_width, WIDTH),
            "attention.wo": linear(WIDTH, WIDTH),
            "feed_forward.w1": linear(MLP_WIDTH, WIDTH),
            "feed_forward.w2": linear(WIDTH, MLP_WIDTH),
            "feed_forward.w3": linear(MLP_WIDTH, WIDTH),
            "attention_norm": norm(),
            "ffn_norm": norm(),
        }
        return {f"{prefix}.{name}": weight for name, weight in parts.items()}

    weights = {
        "vision_encoder.patch_conv": linear(WIDTH, 3, _PATCH_SIZE, _PATCH_SIZE),
        "vision_encoder.ln_pre": norm(),
        "vision_language_adapter.w_in": linear(WIDTH, WIDTH),
        "vision_language_adapter.w_out": linear(WIDTH, WIDTH),
        "tok_embeddings": linear(_VOCABULARY, WIDTH, gain=WIDTH**0.5),
        "norm": norm(),
        "output": linear(_VOCABULARY, WIDTH),
    }
    for index in range(VISION_LAYERS):
        weights |= block(f"vision_encoder.transformer.layers.{index}", WIDTH)
    for index in range(TEXT_LAYERS):
        weights |= block(f"layers.{index}", WIDTH // HEADS * KV_HEADS)
    return {f"{name}.weight": weight.bfloat16() for name, weight in weights.items()}
