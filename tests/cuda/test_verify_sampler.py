"""The part `sampler` in `verify`, with n-gram drafts on vLLM's GPU runner."""

import pytest

from tests.cuda.engines import BLOCK_SIZE, FLEX, on_the_bed
from tests.verify.sampler_on_a_bed import NGRAM, found_in, script

# The interpreter is too slow for all requests. These have masks, or repeat themselves.
ONLY = ("allowed_token_ids", "structured_outputs", "min_p", "n")


@pytest.mark.thorough
def test_drafts_are_accepted_and_rejected_and_the_sampler_passes(checkpoint, tmp_path):
    options = {
        "dtype": "bfloat16",
        "attention_backend": FLEX,
        "block_size": BLOCK_SIZE,
        "num_gpu_blocks_override": 64,
        "max_model_len": 64,
        "max_num_batched_tokens": 128,
        "max_num_seqs": 12,
        "speculative_config": NGRAM,
    }
    result = on_the_bed(*script(tmp_path, checkpoint("qwen3"), ONLY, **options))
    assert result.returncode == 0, result.stderr[-4000:]
    found = found_in(tmp_path)
    assert (found["verdict"], found["is_whole"]) == ("rounding", True), found
    phases = found["phases"]
    assert 0 < phases["bonus"] < phases["drafted"] / NGRAM["num_speculative_tokens"]
