"""The part `sampler` in `verify`, on unmodified vllm-gaudi."""

import pytest

from tests.gaudi import bed
from tests.verify.sampler_on_a_bed import NGRAM, found_in, script

pytestmark = pytest.mark.thorough
OPTIONS = {"max_model_len": 256, "max_num_seqs": 32, "block_size": bed.BLOCK_SIZE}


@pytest.fixture
def found_with(checkpoint, tmp_path):
    def run(**options):
        command = script(tmp_path, checkpoint("qwen3"), **OPTIONS, **options)
        bed.output_of(*command, GAUDI_BED_CACHE_GIB="0.05")
        print(found_in(tmp_path))
        return found_in(tmp_path)

    return run


def test_penalties_miss_tokens_under_async_scheduling(found_with):
    found = found_with(async_scheduling=True)
    assert (found["verdict"], found["causes"][:1]) == ("bug", ["penalty"]), found["text"]


def test_it_passes_without_async_scheduling(found_with):
    found = found_with(async_scheduling=False)
    assert (found["verdict"], found["is_whole"]) == ("rounding", True), found


def test_with_drafts_it_gets_nothing_that_it_refuses_or_dies_on(found_with):
    found = found_with(async_scheduling=False, speculative_config=NGRAM)
    assert found["is_whole"], found
    left_out = {f"the sampler's {x}" for x in ("min_p", "logit_bias", "allowed_token_ids")}
    assert left_out <= found["gaps"].keys()
