"""Q, K and V from every attention layer of trained models."""

from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from vllm_toy.demo.inputs import house

TUNING = {
    "GPT-2": "openai-community/gpt2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ViT": "google/vit-base-patch16-224",
    "SmolVLM": "HuggingFaceTB/SmolVLM-256M-Instruct",
}
HELD_OUT = {"BERT": "google-bert/bert-base-uncased", "DINOv2": "facebook/dinov2-small"}
_TOKENS = 512


@dataclass(frozen=True)
class Layer:
    """Float32 `[1, H, L, D]`, as the layer's kernel receives them."""

    query: Tensor
    key: Tensor
    value: Tensor
    is_causal: bool


def _runner(name: str, model: Any) -> Callable[[], object]:
    if model.main_input_name == "input_ids" and not hasattr(model, "vision_model"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        # English prose that comes with Python.
        text = tokenizer(
            topics["objects"], return_tensors="pt", truncation=True, max_length=_TOKENS
        )
        return lambda: model(text.input_ids)
    tower = getattr(model, "vision_model", model)
    side = min(tower.config.image_size, 384 if tower is not model else 224)
    pixels = torch.tensor(bytearray(house(side, side).tobytes())).view(1, side, side, 3)
    pixels = pixels.permute(0, 3, 1, 2) / 127.5 - 1
    return lambda: tower(pixels + 0.1 * torch.randn(pixels.shape, generator=torch.manual_seed(0)))


@torch.no_grad()
def record(name: str) -> list[Layer]:
    layers = []

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        layers.append(Layer(query, key, value, bool(module.is_causal)))
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    transformers.logging.set_verbosity_error()
    transformers.AttentionInterface.register("recorded", attend)
    model = transformers.AutoModel.from_pretrained(
        name, dtype=torch.float32, attn_implementation="recorded"
    )
    _runner(name, model)()
    return layers
