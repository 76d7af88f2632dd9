"""Verifies engines with drafts, a KV connector and prompt embeddings, and saves what it found."""

import json
import sys
from pathlib import Path

import pytest
import safetensors.torch

import vllm_toy
from tests.support.in_process import load_model_class
from tests.verify.path_faults import hashed_without, only
from vllm_toy.verification.workload import plan


def summary(llm):
    found = vllm_toy.verify(llm)
    return {
        "verdict": found.verdict,
        "text": str(found),
        "first": found.first and [found.first.name, found.first.requests],
        "taken": sorted({trait for request in found.requests for trait in request.traits}),
        "gaps": [gap.what for gap in found.unchecked],
    }


def connector_steps(builder):
    return [step for steps in plan.connector_steps(builder) for step in steps]


def with_a_connector(llm, patch):
    only(patch, plan.cache_steps, connector_steps, plan.scheduling_steps)
    yield summary(llm)
    load = safetensors.torch.load_file

    def exchange_tokens_and_heads(path):
        return {name: x.transpose(0, 1).reshape(x.shape) for name, x in load(path).items()}

    patch.setattr(safetensors.torch, "load_file", exchange_tokens_and_heads)
    only(patch, connector_steps)
    yield summary(llm)


def with_embeddings(llm, patch):
    only(patch, lambda builder: [builder.alone("plain", 20, 2)], plan.embedding_steps)
    yield summary(llm)
    with hashed_without("embeddings"):
        yield summary(llm)


def main(result, model, *engines):
    from vllm import LLM

    load_model_class(model)
    found = []
    for options in map(json.loads, engines):
        llm = LLM(model, **options)
        check = with_embeddings if options.get("enable_prompt_embeds") else with_a_connector
        with pytest.MonkeyPatch.context() as patch:
            found += check(llm, patch)
        llm.llm_engine.engine_core.shutdown()
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
