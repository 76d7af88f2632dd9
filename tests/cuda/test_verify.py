"""`verify` under vLLM's GPU runner."""

import json

import pytest

from tests.cuda.engines import BLOCK_SIZE, FLEX, STEP_TOKENS, TRITON, on_the_bed, thorough
from tests.verify.engines import assert_found_on_a_bed, bed_script
from tests.verify.split_faults import AT_THE_START, EXTENSION

SECOND_MLP = "model.layers.1.mlp"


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
@pytest.mark.parametrize(
    ("flags", "fault", "wrong"),
    [
        (["-dp=2", "--enforce-eager"], ["too_large", SECOND_MLP, 1, [0]], SECOND_MLP),
        (["-pp=2"], None, None),
        (["-pp=2"], ["undivided", SECOND_MLP, 0, [1]], SECOND_MLP),
        (["-pp=2"], ["handover", "", 0, [0]], "model.layers."),
    ],
    ids=["replicas", "pipeline in graphs", "a stage in graphs", "handover in graphs"],
)
def test_two_devices(checkpoint, monkeypatch, flags, fault, wrong):
    monkeypatch.setenv("CUDA_BED_DEVICES", "2")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    monkeypatch.setenv(AT_THE_START, json.dumps([fault] if fault else []))
    backend = FLEX if "--enforce-eager" in flags else TRITON
    flags = [*flags, f"--attention-backend={backend}", f"--worker-extension-cls={EXTENSION}"]
    flags += ["--max-model-len=64", "--max-num-seqs=3", "--num-gpu-blocks-override=16"]
    flags += [f"--max-num-batched-tokens={STEP_TOKENS}", "--dtype=bfloat16", "--quick"]
    result = on_the_bed("vllm-toy", "verify", checkpoint("qwen3"), *flags, "--json")
    report = json.loads(result.stdout)
    assert result.returncode == bool(fault), report
    assert not any("data-parallel ranks" in gap["what"] for gap in report["unchecked"])
    if fault:
        assert report["first"].startswith(wrong), report["summary"]
    else:
        assert {part["verdict"] for part in report["parts"]} == {"rounding"}, report["summary"]
