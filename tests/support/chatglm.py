"""A generated ChatGLM: an architecture that vLLM runs and transformers lacks."""

import json

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import LOGIT_STD, VOCABULARY, _byte_tokenizer

HIDDEN, INNER, HEADS, KV_HEADS, HEAD_SIZE = 128, 192, 4, 2, 32


def write_chatglm(folder, seed=0, num_layers=2, **overrides):
    config = {
        "architectures": ["ChatGLMModel"],
        "model_type": "chatglm",
        "num_layers": num_layers,
        "padded_vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "ffn_hidden_size": INNER,
        "kv_channels": HEAD_SIZE,
        "num_attention_heads": HEADS,
        "multi_query_attention": True,
        "multi_query_group_num": KV_HEADS,
        "original_rope": True,
        "seq_length": 2048,
        "tie_word_embeddings": False,
        "eos_token_id": 2,
    }
    generator = torch.Generator().manual_seed(seed)

    def matrix(rows, columns, gain=1.0):
        return torch.randn(rows, columns, generator=generator) * gain * columns**-0.5

    weights = {
        "embedding.word_embeddings": matrix(VOCABULARY, HIDDEN),
        "encoder.final_layernorm": torch.ones(HIDDEN),
        "output_layer": matrix(VOCABULARY, HIDDEN),
    }
    for index in range(num_layers):
        query_and_key = matrix((HEADS + KV_HEADS) * HEAD_SIZE, HIDDEN, LOGIT_STD**0.5)
        layer = {
            "input_layernorm": torch.ones(HIDDEN),
            "self_attention.query_key_value": torch.cat(
                [query_and_key, matrix(KV_HEADS * HEAD_SIZE, HIDDEN)]
            ),
            "self_attention.dense": matrix(HIDDEN, HIDDEN),
            "post_attention_layernorm": torch.ones(HIDDEN),
            "mlp.dense_h_to_4h": matrix(2 * INNER, HIDDEN),
            "mlp.dense_4h_to_h": matrix(HIDDEN, INNER),
        }
        weights |= {f"encoder.layers.{index}.{name}": x for name, x in layer.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {f"transformer.{name}.weight": x for name, x in weights.items()},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(json.dumps(config | overrides))
    _byte_tokenizer().save_pretrained(folder)
    return folder
