"""`verify` inside full CUDA graphs."""

import pytest

from tests.cuda.engines import BLOCK_SIZE, STEP_TOKENS, TRITON, on_the_bed
from tests.cuda.test_speculation import NGRAM
from tests.verify import in_graphs

OPTIONS = {
    "dtype": "bfloat16",
    "attention_backend": TRITON,
    "block_size": BLOCK_SIZE,
    "num_gpu_blocks_override": 16,
    "max_model_len": 64,
    "max_num_batched_tokens": STEP_TOKENS,
    "max_num_seqs": 2,
}


def run(folder, model, fault="", **options):
    result = on_the_bed(*in_graphs.script(folder, model, fault, **OPTIONS | options))
    assert result.returncode == 0, result.stderr[-4000:]
    return in_graphs.found_in(folder)


def test_a_kernel_that_is_wrong_only_in_graphs_is_named(checkpoint, tmp_path):
    run(tmp_path, checkpoint("qwen3"), "tests.cuda.graph_faults.scale")
    in_graphs.assert_all_is_found(tmp_path)


@pytest.mark.thorough
def test_without_the_capture_the_tokens_in_graphs_are_listed(checkpoint, tmp_path):
    found = run(tmp_path, checkpoint("qwen3"), capture=False)
    assert (found["sound"]["verdict"], found["mlp"]["verdict"]) == ("rounding", "bug")
    assert "enable(capture=True)" in found["sound"]["text"]


@pytest.mark.thorough
def test_drafts_do_not_hide_the_parts(checkpoint, tmp_path):
    found = run(tmp_path, checkpoint("qwen3"), speculative_config=NGRAM)
    sound = found["sound"]
    assert {sound["verdict"], *sound["parts"].values()} == {"rounding"}, sound["text"]
    assert found["mlp"]["parts"][in_graphs.MLP] == "bug", found["mlp"]["text"]
