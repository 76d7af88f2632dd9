"""`verify` under vLLM's GPU runner."""

import pytest

from tests.cuda.engines import BLOCK_SIZE, FLEX, STEP_TOKENS, TRITON, on_the_bed
from tests.verify.engines import assert_found_on_a_bed, bed_script


@pytest.mark.thorough
@pytest.mark.parametrize(("backend", "cache"), [(TRITON, "auto"), (TRITON, "fp8"), (FLEX, "auto")])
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
