"""`verify` under vllm-gaudi: in a script, and with `--url` from another vLLM release."""

import pytest

from tests.gaudi import bed
from tests.support.traces import toy_json
from tests.verify.engines import assert_found_on_a_bed, bed_script


@pytest.mark.thorough
def test_a_sound_engine_passes_and_a_wrong_part_is_named(checkpoint, tmp_path):
    options = {"max_model_len": 512, "max_num_seqs": 4, "block_size": bed.BLOCK_SIZE}
    script = bed_script(tmp_path, checkpoint("qwen3"), max_num_batched_tokens=128, **options)
    bed.output_of(*script, GAUDI_BED_CACHE_GIB="0.02")
    assert_found_on_a_bed(tmp_path)


def test_a_sound_server_passes_and_one_with_other_settings_does_not(decoder, checkpoint):
    command = ["verify", checkpoint("mistral"), "--url", decoder.server.http.base_url]
    code, report = toy_json(*command, "--max-num-batched-tokens", 128)
    assert (code, report["verdict"]) == (0, "rounding"), report["summary"]
    assert any("chunked prefill" in request["traits"] for request in report["requests"])
    code, report = toy_json(*command, "--hf-overrides", '{"hidden_act": "relu"}')
    assert (code, report["outputs"]["verdict"]) == (1, "bug")
