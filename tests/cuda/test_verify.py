"""`verify` under vLLM's GPU runner."""

import json

import pytest

from tests.cuda.engines import BLOCK_SIZE, FLEX, STEP_TOKENS, TRITON, on_the_bed, thorough
from tests.verify.engines import assert_found_on_a_bed, bed_script


@pytest.mark.parametrize(
    ("backend", "cache"), [thorough(TRITON, "auto"), thorough(TRITON, "fp8"), (FLEX, "auto")]
)
def test_a_sound_engine_passes_and_a_wrong_part_is_named(checkpoint, tmp_path, backend, cache):
    options = {
        "dtype": "bfloat16",
        "attention_backend": backend,
        "kv_cache_dtype": cache,
        "block_size": BLOCK_SIZE,
        "num_gpu_blocks_override": 16,
        "max_model_len": 64,
        "max_num_batched_tokens": STEP_TOKENS,
        "max_num_seqs": 3,
    }
    result = on_the_bed(*bed_script(tmp_path, checkpoint("qwen3"), **options))
    assert result.returncode == 0, result.stderr[-4000:]
    assert_found_on_a_bed(tmp_path)


@pytest.mark.thorough
def test_two_data_parallel_ranks(checkpoint, monkeypatch):
    monkeypatch.setenv("CUDA_BED_DEVICES", "2")
    flags = ["-dp=2", "--enforce-eager", f"--attention-backend={FLEX}", "--dtype=bfloat16"]
    flags += ["--max-model-len=64", "--max-num-seqs=3", "--num-gpu-blocks-override=16"]
    result = on_the_bed("vllm-toy", "verify", checkpoint("qwen3"), *flags, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"]) == (0, "rounding"), report["summary"]
    assert not any("data-parallel ranks" in gap["what"] for gap in report["unchecked"])
