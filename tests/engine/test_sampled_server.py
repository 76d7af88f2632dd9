"""A trained vision model behind `vllm serve`, at the default budget."""

import pytest

from tests.support.checkpoints import SMOLVLM
from tests.support.engines import serve
from tests.support.inputs import messages
from tests.support.traces import toy_json
from vllm_toy import load_trace
from vllm_toy.demo.picture import house


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The answer and the counters, from a server that has since been stopped."""
    trace = tmp_path_factory.mktemp("trace")
    flags = [
        "--plugin",
        "vllm_toy",
        "--toy-shadow",
        trace,
        "--toy-shadow-model",
        "--mm-processor-kwargs",
        {"do_image_splitting": False},
    ]
    with serve(SMOLVLM, tmp_path_factory.mktemp("log") / "log", *flags) as server:
        server.rpc("write_counters_only_when_flushed")
        answer = server.chat(messages([house()], "What is in this picture?"), max_tokens=24)
        calls = server.rpc("vision_op_calls")
        server.rpc("wait_for_checks")  # A busy machine needs longer for them than a shutdown has.
        server.rpc("wait_for_the_reference")
        assert not load_trace(trace).runs[0].status.verdicts
    return answer["choices"][0]["message"]["content"], calls, trace


def test_the_answer_comes_through_our_attention(served):
    answer, calls, _ = served
    assert "house" in answer.lower()
    assert calls[0]["attend"] >= 12


def test_one_request_gets_every_layer_checked(served):
    code, report = toy_json("report", served[2])
    assert (code, report["verdict"], report["errors"], report["dropped"]) == (0, "rounding", 0, 0)
    assert [layer["kind"] for layer in report["layers"] if layer["checks"]] == ["vision"] * 12 + [
        "decoder"
    ] * 30
    assert any("decode" in layer["phases"] for layer in report["layers"])
    assert [part["verdict"] for part in report["parts"]] == ["rounding"] * (30 * 5 + 3)


def test_a_clean_shutdown_flushes(served):
    trace = load_trace(served[2])
    assert trace.runs[0].status.verdicts == {"rounding": len(trace.findings)}
