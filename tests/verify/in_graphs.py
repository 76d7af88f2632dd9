"""A user's script for an engine with graphs. Some of its faults exist only inside those."""

import importlib
import json
import os
import sys
from pathlib import Path

import vllm_toy
from scripts.benchmarks.whole_model.planting import PLANTER, planted
from tests.verify.on_a_bed import summary

MLP = "model.layers.0.mlp"
ATTENTION = "model.layers.0.self_attn"
# They repeat themselves, so that n-gram speculation finds drafts.
PROMPTS = [{"prompt_token_ids": [*range(10, 10 + n)] * 2, "max_tokens": 10} for n in (9, 6)]


def script(folder, model, fault, capture=True, **options):
    """`fault` is the dotted name of a context manager, which is given a kernel's layer."""
    arguments = [folder / "found.json", model, fault, json.dumps(capture), json.dumps(options)]
    return ["python", "-m", __name__, *arguments]


def found_in(folder):
    return json.loads((folder / "found.json").read_text())


def assert_all_is_found(folder):
    found = found_in(folder)
    sound = found["sound"]
    assert {sound["verdict"], *sound["parts"].values()} == {"rounding"}, sound["text"]
    assert "the parts on some tokens" not in sound["text"]
    for name, part, cause in (("mlp", MLP, "gain"), ("kernel", ATTENTION, "scale")):
        wrong = [x for x, verdict in found[name]["parts"].items() if verdict == "bug"]
        assert (wrong[:1], found[name]["causes"]) == ([part], [cause]), found[name]["text"]


def main(result, model, fault, capture, options):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    vllm_toy.enable(replace=False, capture=json.loads(capture))
    from vllm import LLM

    llm = LLM(model, worker_extension_cls=PLANTER, **json.loads(options))
    found = {"sound": vllm_toy.verify(llm, PROMPTS)}
    with planted(llm, "weights_too_large", MLP):
        found["mlp"] = vllm_toy.verify(llm, PROMPTS)
    if fault:
        module, _, name = fault.rpartition(".")
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
        with getattr(importlib.import_module(module), name)(layers[f"{ATTENTION}.attn"]):
            found["kernel"] = vllm_toy.verify(llm, PROMPTS)
    Path(result).write_text(json.dumps({name: summary(x) for name, x in found.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
