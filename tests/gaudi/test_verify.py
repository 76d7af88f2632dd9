"""`verify` under vllm-gaudi: in a script, as a command, and with `--url` from another vLLM."""

import json

import pytest

from tests.gaudi import bed
from tests.support.checkpoints import SMOLLM, SMOLVLM
from tests.support.traces import toy_json
from tests.verify import in_graphs
from tests.verify.engines import assert_found_on_a_bed, bed_script

SMALL = ["--quick", "--max-model-len", 1024, "--max-num-seqs", 4, "--enforce-eager"]


def verify(model, *flags, **variables):
    command = ["vllm-toy", "verify", model, *SMALL, *flags, "--json"]
    result = bed.run(*command, GAUDI_BED_CACHE_GIB="0.1", **variables)
    return result.returncode, json.loads(result.stdout)


def reasons(report):
    return {gap["what"]: gap["why"] for gap in report["unchecked"]}


def assert_all_parts_pass(report):
    verdicts = {report["outputs"]["verdict"], *(part["verdict"] for part in report["parts"])}
    assert verdicts == {"rounding"}, report["summary"]


@pytest.mark.parametrize("merged", [pytest.param("false", marks=pytest.mark.thorough), "true"])
def test_a_sound_engine_passes_and_a_wrong_part_is_named(checkpoint, tmp_path, merged):
    options = {"max_model_len": 512, "max_num_seqs": 4, "block_size": bed.BLOCK_SIZE}
    script = bed_script(tmp_path, checkpoint("qwen3"), max_num_batched_tokens=128, **options)
    bed.output_of(*script, GAUDI_BED_CACHE_GIB="0.02", VLLM_MERGED_PREFILL=merged)
    assert_found_on_a_bed(tmp_path)


def test_a_kernel_that_is_wrong_only_when_compiled_is_named(checkpoint, tmp_path):
    options = {"max_model_len": 256, "max_num_seqs": 2, "block_size": bed.BLOCK_SIZE}
    fault = "tests.gaudi.faults.miscompiled_scale_of"
    script = in_graphs.script(tmp_path, checkpoint("qwen3"), fault, **options)
    bed.output_of(*script, GAUDI_BED_CACHE_GIB="0.02")
    in_graphs.assert_all_is_found(tmp_path)


def test_a_sound_server_passes_and_one_with_other_settings_does_not(decoder, checkpoint):
    command = ["verify", checkpoint("mistral"), "--url", decoder.server.http.base_url, "--quick"]
    code, report = toy_json(*command, "--max-num-batched-tokens", 128, "--prompt-logprobs")
    assert (code, report["verdict"]) == (0, "rounding"), report["summary"]
    assert any("chunked prefill" in request["traits"] for request in report["requests"])
    code, report = toy_json(*command, "--hf-overrides", '{"hidden_act": "relu"}')
    assert (code, report["outputs"]["verdict"]) == (1, "bug")
    code, report = toy_json(*command, "--dtype", "float32")  # It serves that in bfloat16 too.
    assert (code, report["verdict"]) == (0, "precision_loss")


def test_a_multimodal_server_survives(chunked_pixtral, checkpoint):
    server = chunked_pixtral.server
    code, report = toy_json(
        "verify", checkpoint("pixtral"), "--url", server.http.base_url, "--quick"
    )
    assert (code, report["verdict"]) == (0, "rounding"), report["summary"]
    assert server.complete([5, 6, 7])["usage"]["completion_tokens"]


@pytest.mark.thorough
def test_an_engine_with_lora_survives(checkpoint):
    code, report = verify(checkpoint("qwen3"), "--enable-lora")
    assert_all_parts_pass(report)
    assert (code, "LoRA adapters" in reasons(report)) == (3, True)
    assert "--enable-lora" in reasons(report)["the logprobs of prompts"]


@pytest.mark.thorough
def test_smollm_with_merged_prefill():
    code, report = verify(SMOLLM, VLLM_MERGED_PREFILL="true")
    assert_all_parts_pass(report)
    assert code == 0


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [[], ["--plugin", "vllm_toy"]])
def test_smolvlm(flags):
    code, report = verify(SMOLVLM, *flags)
    assert_all_parts_pass(report)
    assert (code, "images" in [request["name"] for request in report["requests"]]) == (0, True)


@pytest.mark.thorough
def test_a_picture_that_would_kill_the_engine_is_not_sent():
    code, report = verify(SMOLVLM, "--mm-processor-kwargs", '{"do_image_splitting": false}')
    assert (code, report["outputs"]["verdict"]) == (3, "rounding")
    assert "not sent" in reasons(report)["the request 'images'"]
