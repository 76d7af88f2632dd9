"""Small vision-language checkpoints, each with a byte tokenizer and a processor of our making."""

import copy
import json
import re
from pathlib import Path

import tokenizers
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import DECODERS, TEXT, VOCABULARY, randomise
from vllm_toy.demo.inputs import LOGIT_STD

_COMMON = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
_GEMMA = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_QWEN = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
# What stands for one image in a prompt.
PLACEHOLDERS = {
    "gemma3_vision": "<start_of_image>",
    "qwen2_5_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>",
}
VIDEO_PLACEHOLDER = "<|vision_start|><|video_pad|><|vision_end|>"  # Only the Qwens read video.

_WIDTHS = {"hidden_size": 128, "intermediate_size": 192}
# 12 x 12 patches, which Gemma pools to 36 tokens: more than its decoder's window of 24.
SIGLIP = _WIDTHS | {
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "image_size": 168,
    "patch_size": 14,
    "vision_use_head": False,
}
# Windows of 8 x 8 patches, as released, in the first and the last layer.
QWEN2_5 = _WIDTHS | {
    "depth": 3,
    "num_heads": 4,
    "out_hidden_size": TEXT["hidden_size"],
    "window_size": 112,
    "fullatt_block_indexes": [1],
}
QWEN3 = _WIDTHS | {
    "depth": 3,
    "num_heads": 4,
    "out_hidden_size": TEXT["hidden_size"],
    "num_position_embeddings": 144,
    "deepstack_visual_indexes": [0, 1],
}


def byte_tokenizer(named, words=()):
    """One token for each byte, for each of `named`, and for each of `words`."""
    special = [*_COMMON.values(), *named.values()]
    tokens = [*special, *words, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"<{index}>" for index in range(VOCABULARY - len(tokens))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    core.add_tokens(list(words))
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=named, **_COMMON)


def chat_template(placeholder):
    return (
        "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
        "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
        "{% elif part.type == 'video' %}"
        + VIDEO_PLACEHOLDER
        + "{% else %}"
        + placeholder
        + "{% endif %}{% endfor %}{% endif %}{% endfor %}"
    )


@torch.no_grad()
def randomise_vision(model, seed=0):
    """As `randomise`, which does not know Qwen's fused `qkv` or tables of positions."""
    randomise(model, seed)
    for name, weight in model.named_parameters():
        if name.endswith("attn.qkv.weight"):
            weight[: 2 * len(weight) // 3] *= LOGIT_STD**0.5
        elif name.endswith(("pos_embed.weight", "position_embedding.weight")):
            weight *= 0.5 * weight.shape[1] ** 0.5
    return model


def _gemma3():
    # vLLM looks these runs of newlines up in the vocabulary.
    tokenizer = byte_tokenizer(_GEMMA, ["\n" * count for count in range(1, 5)])
    config = tf.Gemma3Config(
        text_config=copy.deepcopy(DECODERS["gemma3"][1]),
        vision_config=dict(SIGLIP),
        mm_tokens_per_image=36,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    side = SIGLIP["image_size"]
    images = tf.Gemma3ImageProcessor(size={"height": side, "width": side})
    return config, tf.Gemma3Processor(images, tokenizer, image_seq_length=36)


def _qwen(config_class, processor_class, video_class, vision, rope):
    tokenizer = byte_tokenizer(_QWEN)
    rope = rope | {"rope_type": "default", "rope_theta": 1e6}
    config = config_class(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config=copy.deepcopy(vision),
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN.items()},
    )
    patch_size = config.vision_config.patch_size
    # From 4 to 1,024 patches.
    size = {"shortest_edge": (2 * patch_size) ** 2, "longest_edge": (32 * patch_size) ** 2}
    images = tf.Qwen2VLImageProcessor(size=dict(size), patch_size=patch_size)
    # As released. vLLM normalises a video with the figures for images.
    figures = {"image_mean": images.image_mean, "image_std": images.image_std}
    videos = video_class(size=dict(size), patch_size=patch_size, **figures)
    return config, processor_class(images, tokenizer, videos)


def _qwen2_5():
    classes = (tf.Qwen2_5_VLConfig, tf.Qwen2_5_VLProcessor, tf.Qwen2VLVideoProcessor)
    return _qwen(*classes, QWEN2_5, {"mrope_section": [4, 6, 6]})


def _qwen3():
    classes = (tf.Qwen3VLConfig, tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor)
    return _qwen(*classes, QWEN3, {"mrope_section": [6, 5, 5], "mrope_interleaved": True})


VISION_MODELS = {"gemma3_vision": _gemma3, "qwen2_5_vl": _qwen2_5, "qwen3_vl": _qwen3}


def _name_as_released(path):
    """transformers has dropped a level from SigLIP's names, and vLLM has not."""
    weights = {
        re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): weight
        for name, weight in load_file(path).items()
    }
    save_file({name: x.clone() for name, x in weights.items()}, path, {"format": "pt"})


def _configure_as_released(path):
    """Released Qwens say nothing of the tower's RoPE, and older transformers cannot read it."""
    config = json.loads(path.read_text())
    config["vision_config"].pop("rope_parameters", None)
    path.write_text(json.dumps(config))


def save_vision_model(folder, config, processor, seed=0):
    model = tf.AutoModelForImageTextToText.from_config(config)
    randomise_vision(model, seed).save_pretrained(folder)
    _name_as_released(Path(folder) / "model.safetensors")
    _configure_as_released(Path(folder) / "config.json")
    processor.save_pretrained(folder)


def write_vision_model(folder, family, seed=0):
    """Write one of `VISION_MODELS`."""
    config, processor = VISION_MODELS[family]()
    processor.chat_template = chat_template(PLACEHOLDERS[family])
    save_vision_model(folder, config, processor, seed)
