"""The part `sampler` in `verify`, on unmodified vllm-gaudi."""

import pytest

from tests.gaudi import bed
from tests.verify.sampler_on_a_bed import NGRAM, found_in, script
from vllm_toy.oracle.sampler.records import PENALTIES

pytestmark = pytest.mark.thorough
OPTIONS = {"max_model_len": 256, "max_num_seqs": 32, "block_size": bed.BLOCK_SIZE}


@pytest.fixture
def found_with(checkpoint, tmp_path):
    def run(only=(), **options):
        command = script(tmp_path, checkpoint("qwen3"), only, **OPTIONS, **options)
        bed.output_of(*command, GAUDI_BED_CACHE_GIB="0.05")
        return found_in(tmp_path)

    return run


def test_ignored_settings_and_late_penalties_are_found(found_with):
    only = (
        "seed",
        "n",
        "min_p",
        "min_tokens",
        "structured_outputs",
        "allowed_token_ids",
        *PENALTIES,
    )
    found = found_with(only, async_scheduling=True)
    assert (found["verdict"], found["is_whole"]) == ("bug", True), found
    assert {"penalty", "token_mask", "logit_bias"} <= set(found["causes"]), found["text"]
    assert not {"seed_ignored", "logprobs", "stop"} & set(found["causes"]), found["text"]
    assert "the sampler's bad_words" in found["gaps"]


def test_with_drafts_it_gets_nothing_that_it_refuses_or_dies_on(found_with):
    found = found_with(async_scheduling=False, speculative_config=NGRAM)
    assert found["is_whole"], found
    assert {"the sampler's temperature", "the sampler's min_p"} <= found["gaps"].keys()
