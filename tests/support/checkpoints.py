"""Small checkpoints in the Hugging Face format, with real weight files and sharp attention."""

import json

import tokenizers
import torch
import transformers as tf

from vllm_toy.demo.checkpoint import LOGIT_STD

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
BERT = "google-bert/bert-base-uncased"
VIT = "google/vit-base-patch16-224"
GPT2 = "openai-community/gpt2"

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


@torch.no_grad()
def randomise(model):
    """Unit-gain weights, with Q and K scaled so that logits have a deviation near LOGIT_STD."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "sinks" in name:
            weight.copy_(3 + noise)
        elif weight.ndim == 1:
            weight.add_(0.1 * noise)
        else:
            sharp = any(
                part in name for part in ("q_proj", "k_proj", "qkv_proj", "query_key_value")
            )
            weight.copy_(noise * weight[0].numel() ** -0.5 * (LOGIT_STD**0.5 if sharp else 1))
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


def write_decoder(folder, family):
    window = {"sliding_window": 24, "layer_types": ["full_attention", "sliding_attention"]}
    llama3 = {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,
    }
    config = {
        "gemma2": lambda: tf.Gemma2Config(
            **TEXT, **window, attn_logit_softcapping=4.0, query_pre_attn_scalar=24
        ),
        "granite": lambda: tf.GraniteSWAConfig(**TEXT, **window, attention_multiplier=32**-0.5),
        "bloom": lambda: tf.BloomConfig(
            vocab_size=VOCABULARY, hidden_size=128, n_layer=2, n_head=4
        ),
        "mistral": lambda: tf.MistralConfig(**TEXT, sliding_window=None, rope_parameters=llama3),
    }[family]()
    randomise(tf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)


def write_pixtral_hf(folder, family):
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
    randomise(tf.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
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
