"""Embeds a batch without shadow mode and then with it, and writes both results as JSON."""

import json
import sys
from pathlib import Path

from vllm import LLM

import vllm_toy


def embed(model, prompts):
    llm = LLM(model, max_num_seqs=4, enforce_eager=True)
    try:
        return [output.outputs.embedding for output in llm.embed(list(prompts))]
    finally:
        llm.llm_engine.engine_core.shutdown()


def main(folder, model, *prompts):
    plain = embed(model, prompts)
    vllm_toy.enable(shadow=Path(folder, "trace"))
    results = {"plain": plain, "shadowed": embed(model, prompts)}
    Path(folder, "embeddings.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
