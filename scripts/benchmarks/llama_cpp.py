"""Serves a Llama-style model with llama.cpp, in the model's own precision."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tests.support.engines import free_port, running


def _write_gguf(path: Path, model: Any, tokenizer: Any) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(
        [
            " ".join(pair)
            for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        ]
    )
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight, target = weight.detach(), names.get_name(name, (".weight",))
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent pairs, not halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        if weight.ndim == 2 and weight.dtype == torch.bfloat16:
            writer.add_tensor(
                target, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
        else:
            writer.add_tensor(target, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def serving(model: Any, tokenizer: Any) -> Iterator[Callable[..., list[list[int]]]]:
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(path := Path(folder, "model.gguf"), model, tokenizer)
        port, cache = free_port(), "f32" if model.dtype == torch.float32 else "bf16"
        command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", port, "-c", 1024]
        command += ["-t", torch.get_num_threads(), "-ctk", cache, "-ctv", cache]
        options = {
            "temperature": 0,
            "ignore_eos": True,
            "cache_prompt": False,
            "return_tokens": True,
        }
        with running(command, port, Path(folder, "log")) as server:
            yield lambda requests: [
                server.post("/completion", prompt=prompt, n_predict=count, **options)["tokens"]
                for prompt, count in requests
            ]
