"""Checkpoints and engines whose modules end elsewhere than transformers' do."""

import copy
import re
from unittest import mock

import safetensors.torch
import torch
import transformers as tf
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from scripts.benchmarks.whole_model.planting import Planter
from tests.support import checkpoints
from tests.support.checkpoints import TEXT

_GEMMA4 = TEXT | {
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": TEXT["vocab_size"],
}
MODELS = {
    "gemma4_experts": (
        "gemma4_text",
        _GEMMA4
        | {
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
    ),
    "gemma4_shared": (
        "gemma4_text",
        _GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": 2 * _GEMMA4["layer_types"],
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "dory": (
        "dory",
        TEXT
        | {
            "num_hidden_layers": 3,
            "n_input_layers": 1,
            "n_output_layers": 1,
            "layer_types": ["full_attention"] * 3,
            "initializer_range": 1.0,
            "ngpt_alpha_init": 0.3,
        },
    ),
    "hrm": (
        "hrm_text",
        {name: x for name, x in TEXT.items() if name != "num_key_value_heads"}
        | {"H_cycles": 2, "L_cycles": 1, "prefix_lm": False, "embedding_scale": 12.0},
    ),
}


# Released Dory checkpoints give attention and the MLP a layer each.
_BLOCKS = {
    "self_attn": (0, "mixer"),
    "lambda_1": (0, "attn_alpha"),
    "mlp": (1, "mixer"),
    "lambda_2": (1, "mlp_alpha"),
}


def _as_released(name):
    def block(match):
        half, new_name = _BLOCKS[match[2]]
        return f"layers.{2 * int(match[1]) + half}.{new_name}"

    return re.sub(r"layers\.(\d+)\.(\w+)", block, name)


@torch.no_grad()
def write(folder, name, **overrides):
    model_type, settings = MODELS[name]
    # Not through AutoConfig, where vLLM registers classes of its own.
    config = getattr(tf, CONFIG_MAPPING_NAMES[model_type])(**copy.deepcopy(settings | overrides))
    model = checkpoints.randomise(tf.AutoModelForCausalLM.from_config(config))
    for path, weight in model.named_parameters():
        if path.endswith("q_norm.weight"):  # Gemma 4 does not scale its attention's logits.
            weight.mul_(0.3)
        if name == "dory" and "embed_tokens" in path:  # As trained. vLLM relies on it.
            weight.div_(weight.norm(dim=1, keepdim=True))
    model.save_pretrained(folder)
    if name == "dory":
        file = folder / "model.safetensors"
        weights = {_as_released(x): y.clone() for x, y in safetensors.torch.load_file(file).items()}
        safetensors.torch.save_file(weights, file, {"format": "pt"})
    checkpoints._byte_tokenizer().save_pretrained(folder)
    return folder


def scaled(module, gain):
    """A context in which the module's result, or the first of them, is multiplied."""
    sound = module.forward

    def forward(*args, **kwargs):
        result = sound(*args, **kwargs)
        return (gain * result[0], *result[1:]) if isinstance(result, tuple) else gain * result

    return mock.patch.object(module, "forward", forward)


class Fusing(Planter):
    """A worker extension that makes the calls of vLLM's CUDA code for Qwen3.5.

    Each all-reduce is put off until the next norm, which runs past its module, and linear
    attention is called by a platform's method.
    """

    def fuse(self):
        from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce

        model = self.get_model().model
        self.unreduced = set()

        def fused(norm, x, residual):
            if residual is None:
                return norm(x), x
            return norm.forward_native(x if norm in self.unreduced else all_reduce(x), residual)

        def forward_of(layer):
            def forward(positions, hidden_states, residual, **kwargs):
                x, residual = fused(layer.input_layernorm, hidden_states, residual)
                if hasattr(layer, "linear_attn"):
                    x = layer.linear_attn.forward_cuda(x)
                else:
                    x = layer.self_attn(hidden_states=x, positions=positions)
                x, residual = fused(layer.post_attention_layernorm, x, residual)
                return layer.mlp(x), residual

            return forward

        for layer in model.layers:
            layer.forward = forward_of(layer)
            if hasattr(layer.mlp, "down_proj"):
                layer.mlp.down_proj.reduce_results = False
            if hasattr(layer, "linear_attn"):
                type(layer.linear_attn).forward_cuda = type(layer.linear_attn).forward
                layer.linear_attn.out_proj.reduce_results = False
            else:
                layer.self_attn.o_proj.reduce_results = False
        last = model.norm.forward
        if hasattr(model.layers[-1].mlp, "down_proj"):  # Experts do their own all-reduce.
            model.norm.forward = lambda x, residual: last(all_reduce(x), residual)

    def forget_all_reduce(self, norm):
        self.unreduced.add(self.get_model().get_submodule(norm))

    def set_reducing(self, path, reduces):
        self.get_model().get_submodule(path).reduce_results = reduces
