import torch
import transformers as tf

from tests.support.checkpoints import TEXT, randomise


def gemma3(attention="sdpa"):
    sizes = TEXT | {"head_dim": 256, "query_pre_attn_scalar": 200, "sliding_window": 6}
    config = tf.Gemma3TextConfig(**sizes, layer_types=["sliding_attention", "full_attention"])
    return randomise(tf.AutoModelForCausalLM.from_config(config, attn_implementation=attention))


def llama(attention="sdpa"):
    return randomise(
        tf.AutoModelForCausalLM.from_config(tf.LlamaConfig(**TEXT), attn_implementation=attention)
    )


def batch(length, padding=3):
    """Two prompts, the second padded on the left."""
    mask = torch.ones(2, length, dtype=torch.long)
    mask[1, :padding] = 0
    return torch.randint(20, 260, (2, length)), mask


def any_length():
    length = torch.export.Dim("length", min=2, max=512)
    return {"input_ids": {1: length}, "attention_mask": {1: length}}
