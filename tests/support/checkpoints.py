"""Small checkpoints in the Hugging Face format, with real weight files and sharp attention."""

import copy
import json

import tokenizers
import torch
import transformers as tf

from vllm_toy.demo.inputs import LOGIT_STD

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
BERT = "google-bert/bert-base-uncased"
VIT = "google/vit-base-patch16-224"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"

_SPECIAL = ["<unk>", "<s>", "</s>", "<pad>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
VOCABULARY = 320
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 3,
}
VISION = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "head_dim": 32,
    "image_size": 448,
    "patch_size": 14,
    "hidden_act": "silu",
}
_WINDOW = {"sliding_window": 24, "layer_types": ["full_attention", "sliding_attention"]}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 256,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def _text_without(*names):
    return {name: value for name, value in TEXT.items() if name not in names}


# By family: the model type and its settings. Every size suits tensor parallel 2.
DECODERS = {
    "gemma2": (
        "gemma2",
        TEXT | _WINDOW | {"attn_logit_softcapping": 4.0, "query_pre_attn_scalar": 24},
    ),
    "granite": ("granite_swa", TEXT | _WINDOW | {"attention_multiplier": 32**-0.5}),
    "bloom": ("bloom", {"vocab_size": VOCABULARY, "hidden_size": 128, "n_layer": 2, "n_head": 4}),
    "mistral": ("mistral", TEXT | {"sliding_window": None, "rope_parameters": _LLAMA3}),
    "llama": ("llama", TEXT),
    "qwen3": ("qwen3", TEXT),
    "qwen3_moe": ("qwen3_moe", TEXT | _EXPERTS | {"norm_topk_prob": True}),
    "mixtral": ("mixtral", TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma3": (
        "gemma3_text",
        TEXT | {"sliding_window": 24, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _text_without("head_dim")
        | {
            "num_key_value_heads": 4,
            "q_lora_rank": 96,
            "kv_lora_rank": 64,
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 16,
            "v_head_dim": 32,
            "rope_parameters": _YARN,
            "first_k_dense_replace": 1,
            "moe_intermediate_size": 64,
            "n_routed_experts": 16,
            "n_shared_experts": 1,
            "n_group": 4,
            "topk_group": 2,
            "num_experts_per_tok": 3,
            "routed_scaling_factor": 2.5,
            # transformers assumes these two, and vLLM reads them from released configurations.
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        },
    ),
    "qwen3_next": (
        "qwen3_next",
        TEXT
        | _EXPERTS
        | {
            "num_hidden_layers": 4,
            "shared_expert_intermediate_size": 64,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
        },
    ),
    "granite_scaled": (
        "granite",
        TEXT
        | {
            "embedding_multiplier": 12.0,
            "attention_multiplier": 0.125,
            "residual_multiplier": 0.4,
            "logits_scaling": 2.0,
        },
    ),
    "olmo2": ("olmo2", _text_without("head_dim")),
    "phi3": ("phi3", _text_without("head_dim") | {"original_max_position_embeddings": 2048}),
    "qwen2": ("qwen2", _text_without("head_dim")),
    "gpt_neox": (
        "gpt_neox",
        _text_without("head_dim", "num_key_value_heads") | {"use_parallel_residual": True},
    ),
    "cohere": ("cohere", _text_without("head_dim") | {"logit_scale": 0.5}),
    "opt": (
        "opt",
        _text_without("head_dim", "num_key_value_heads", "intermediate_size") | {"ffn_dim": 192},
    ),
    "qwen2_moe": (
        "qwen2_moe",
        _text_without("head_dim") | _EXPERTS | {"shared_expert_intermediate_size": 96},
    ),
}


@torch.no_grad()
def randomise(model, seed=0):
    """Unit-gain weights, with Q and K scaled so that logits have a deviation near LOGIT_STD."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "sinks" in name:
            weight.copy_(3 + noise)
        elif name.endswith(("A_log", "dt_bias")):  # A recurrent state lasts for tens of tokens.
            weight.copy_(noise - 1.5)
        elif weight.ndim == 1:
            weight.add_(0.1 * noise)
        elif ".experts." in name:  # [experts, out, in]
            weight.copy_(noise * weight.shape[-1] ** -0.5)
        else:
            sharp = any(
                part in name for part in ("q_proj", "k_proj", "qkv_proj", "query_key_value")
            )
            weight.copy_(noise * weight[0].numel() ** -0.5 * (LOGIT_STD**0.5 if sharp else 1))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(0.1 * torch.randn(buffer.shape, generator=generator))
    return model.eval()


def _byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spare = [f"<{index}>" for index in range(VOCABULARY - len(_SPECIAL) - len(alphabet))]
    vocabulary = {token: index for index, token in enumerate([*_SPECIAL, *alphabet, *spare])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(_SPECIAL)
    names = dict(zip(("unk_token", "bos_token", "eos_token", "pad_token"), _SPECIAL, strict=False))
    images = dict(
        zip(("image_token", "image_break_token", "image_end_token"), _SPECIAL[4:], strict=True)
    )
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=images, **names)


def write_decoder(folder, family, seed=0, **config_overrides):
    """Write one of `DECODERS`, with weights named as in that family's released checkpoints."""
    model_type, settings = DECODERS[family]
    config = tf.AutoConfig.for_model(model_type, **copy.deepcopy(settings | config_overrides))
    randomise(tf.AutoModelForCausalLM.from_config(config), seed).save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)


def write_pixtral_hf(folder, family, seed=0):
    vision, text = tf.PixtralVisionConfig(**VISION), tf.MistralConfig(**TEXT, sliding_window=None)
    shared = {"vision_config": vision, "text_config": text}
    image_token = _SPECIAL.index("[IMG]")
    config = {
        "llava": lambda: tf.LlavaConfig(
            **shared,
            image_token_index=image_token,
            vision_feature_layer=-1,
            vision_feature_select_strategy="full",
        ),
        "mistral3": lambda: tf.Mistral3Config(**shared, image_token_index=image_token),
        "lighton": lambda: tf.LightOnOcrConfig(
            vision_config=vision, text_config=tf.Qwen3Config(**TEXT), image_token_id=image_token
        ),
    }[family]()
    randomise(tf.AutoModelForImageTextToText.from_config(config), seed).save_pretrained(folder)
    if family == "lighton":  # As the released checkpoints, and vLLM, spell it.
        released = {
            "model_type": "mistral3",
            "architectures": ["LightOnOCRForConditionalGeneration"],
            "image_token_index": image_token,
        }
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | released))
    images = tf.PixtralImageProcessor(size={"longest_edge": 448}, patch_size=14)
    kind = tf.LightOnOcrProcessor if family == "lighton" else tf.PixtralProcessor
    merge = 1 if family == "llava" else 2
    kind(images, _byte_tokenizer(), patch_size=14, spatial_merge_size=merge).save_pretrained(folder)
