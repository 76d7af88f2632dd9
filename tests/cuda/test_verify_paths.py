"""`verify` with drafts, a KV connector and prompt embeddings, on vLLM's GPU runner."""

import json

import pytest

from tests.cuda.engines import BLOCK_SIZE, FLEX, on_the_bed
from tests.cuda.test_speculation import NGRAM
from vllm_toy.verification.traits import Trait

OPTIONS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "attention_backend": FLEX,
    "block_size": BLOCK_SIZE,
    "num_gpu_blocks_override": 40,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
}


@pytest.fixture(scope="module")
def found(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paths")
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(folder / "blocks")},
    }
    engines = [
        OPTIONS | {"kv_transfer_config": connector, "speculative_config": NGRAM},
        OPTIONS | {"enable_prompt_embeds": True},
    ]
    program = ["-m", "tests.cuda.programs.paths", folder / "found.json", checkpoint("qwen3")]
    command = ["env", "VLLM_ENABLE_V1_MULTIPROCESSING=0", "python", *program]
    result = on_the_bed(*command, *map(json.dumps, engines))
    assert result.returncode == 0, result.stderr[-4000:]
    names = ("connector", "wrong connector", "embeddings", "wrong hash")
    return dict(zip(names, json.loads((folder / "found.json").read_text()), strict=True))


def assert_passes_on(run, *paths):
    assert run["verdict"] == "rounding", run["text"]
    assert set(paths) <= set(run["taken"]) - set(run["gaps"]), run["text"]


def test_drafts_meet_every_path_of_a_sound_engine(found):
    paths = (Trait.CONNECTOR, Trait.PREEMPTION, Trait.CHUNKING, Trait.CACHED_PREFIX)
    assert_passes_on(found["connector"], Trait.SPECULATION, *paths)


def test_blocks_that_a_connector_loads_wrongly_are_found(found):
    first = ["model.layers.0.self_attn", ["loaded by the connector"]]
    assert found["wrong connector"]["first"] == first, found["wrong connector"]["text"]


def test_embeddings_are_judged_as_the_tokens_that_they_stand_for(found):
    assert_passes_on(found["embeddings"], Trait.EMBEDDINGS, Trait.CACHED_PREFIX)


def test_other_embeddings_must_miss_the_cache(found):
    assert found["wrong hash"]["first"][0] == "prefix_cache", found["wrong hash"]["text"]
