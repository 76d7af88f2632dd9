"""An offline script on a trained model, and `vllm-toy diff` against the host platform."""

import json

import pytest

from tests.engine.compare import greedy
from tests.gaudi import bed
from tests.support.checkpoints import SMOLLM
from tests.support.in_process import in_process
from tests.support.inputs import PROMPTS
from tests.support.traces import toy_json
from vllm_toy import load_trace

FAULTY = "model.layers.11.self_attn.attn"


@pytest.fixture(scope="module")
def gaudi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gaudi")
    bed.output_of(
        "python", "-m", "tests.gaudi.offline_script", folder, SMOLLM, FAULTY, *PROMPTS[:2]
    )
    return folder


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    trace = tmp_path_factory.mktemp("host")
    with in_process(SMOLLM, {"shadow": trace, "shadow_parity": True}, max_model_len=128) as llm:
        llm.generate(list(PROMPTS[:2]), greedy(3))
    return trace


def test_the_text_is_sensible(gaudi):
    assert json.loads((gaudi / "texts.json").read_text())[0].startswith(" Paris")


def test_every_layer_is_checked_in_prefill_and_decode(gaudi):
    records = [record for record in load_trace(gaudi / "sound") if record.stage == "attention"]
    assert {(record.layer, record.phase) for record in records} == {
        (f"model.layers.{index}.self_attn.attn", phase)
        for index in range(30)
        for phase in ("prefill", "decode")
    }
    code, report = toy_json("report", gaudi / "sound")
    assert (code, report["errors"]) == (0, 0)


def test_diff_against_the_host_finds_no_bug(gaudi, host):
    code, diff = toy_json("diff", host, gaudi / "sound")
    assert (code, diff["first_layer"], len(diff["layers"])) == (0, None, 30)


def test_diff_against_the_host_finds_a_planted_one(gaudi, host):
    code, diff = toy_json("diff", host, gaudi / "faulty")
    assert (code, diff["first_layer"], diff["origin"]) == (1, FAULTY, "attention")
