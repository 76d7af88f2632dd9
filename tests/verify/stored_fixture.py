"""Writes a tiny stored recording, of a checkpoint that is the same under every library's version.

Usage: python -m tests.verify.stored_fixture tests/trace/version_3/recording
"""

import json
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

NAME = "tiny-llama"
WRONG = "model.layers.1.mlp"  # In the eager engine, which has the only bug.
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_IN_A_LAYER = {
    **{f"{name}_layernorm": (64,) for name in ("input", "post_attention")},
    **{f"self_attn.{name}_proj": (32 if name in "kv" else 64, 64) for name in "qkvo"},
    **{f"mlp.{name}_proj": (64, 64) for name in ("gate", "up", "down")},
}


def weights(seed=0):
    shapes = {"model.embed_tokens": (320, 64), "model.norm": (64,), "lm_head": (320, 64)}
    shapes |= {f"model.layers.{i}.{name}": x for i in range(2) for name, x in _IN_A_LAYER.items()}
    generator = random.Random(seed)  # Python keeps the sequence of `random` in every release.

    def tensor(shape):
        steps = [int(128 * generator.random()) - 64 for _ in range(torch.Size(shape).numel())]
        return (torch.tensor(steps).view(shape) / 256 + (len(shape) == 1)).bfloat16()

    return {f"{name}.weight": tensor(shape) for name, shape in shapes.items()}


def write_checkpoint(folder, seed=0, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_CONFIG | changes))
    save_file(weights(seed), folder / "model.safetensors")
    return folder


def write_recording(folder):
    """Record a sound engine that is compiled, and an eager one whose MLP is too large."""
    from scripts.benchmarks.whole_model.planting import planted
    from tests.support.checkpoints import _byte_tokenizer
    from tests.verify.engines import engine
    from vllm_toy.trace.engine_runs import finish_recording, new_recording

    compiled = {"enforce_eager": False, "compilation_config": {"mode": 3, "backend": "eager"}}
    with tempfile.TemporaryDirectory() as temporary, new_recording(folder):
        model = write_checkpoint(Path(temporary))
        _byte_tokenizer().save_pretrained(model)
        with engine(model, **compiled) as llm:
            runs = [_asked(llm, folder, 1, ("-cc.mode=3",))]
        with engine(model) as llm, planted(llm, "too_large", WRONG):
            runs.append(_asked(llm, folder, 2, ("-cc.mode=3", "--enforce-eager")))
        finish_recording(folder, runs)


def _asked(llm, folder, number, flags):
    from tests.support.inputs import random_tokens
    from vllm_toy.integration.frontends import OfflineFrontend
    from vllm_toy.trace.engine_runs import RecordedRun, new_run_folder
    from vllm_toy.verification.asking import EngineAsker
    from vllm_toy.verification.exchange import Watchdog
    from vllm_toy.verification.stored import codes_of
    from vllm_toy.verification.switches import switches_on

    prompts = [{"prompt_token_ids": random_tokens(x, seed=x), "max_tokens": 3} for x in (20, 9)]
    frontend = OfflineFrontend(llm)
    run_folder = new_run_folder(folder, number)
    run = EngineAsker(frontend, Watchdog()).ask(run_folder, prompts, (), False, None)
    checkpoint = replace(run.checkpoint, source=replace(run.checkpoint.source, model=NAME))
    switches = codes_of(switches_on(frontend.config, "cpu"))
    run = replace(run, model=NAME, checkpoint=checkpoint, flags=flags, switches=switches)
    return RecordedRun(run, run_folder)


if __name__ == "__main__":
    write_recording(Path(sys.argv[1]))
