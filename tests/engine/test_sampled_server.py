"""The manual's server: a trained vision model behind `vllm serve`, at the default budget."""

import shlex
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.engines import Server, serve
from tests.support.inputs import messages
from tests.support.manual import assert_shows, blocks, examples, page
from tests.support.traces import toy_json
from vllm_toy import load_trace
from vllm_toy.demo.inputs import house


class Served(NamedTuple):
    server: Server
    trace: Path
    answer: str  # To its first request.


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    trace = tmp_path_factory.mktemp("served") / "trace"
    _, _, model, *flags = shlex.split(blocks(page("production.md"), "sh")[0])
    flags[flags.index("trace")] = trace
    flags += ["--toy-shadow-model", "--mm-processor-kwargs", {"do_image_splitting": False}]
    flags += ["--shutdown-timeout", 60]  # Or vLLM kills its engine at once.
    with serve(model, trace.with_name("log"), *flags) as server:
        answer = server.chat(messages([house()], "What is in this picture?"), max_tokens=24)
        server.rpc("vllm_toy_flush")
        yield Served(server, trace, answer["choices"][0]["message"]["content"])


def test_the_answer_comes_through_our_attention(served):
    assert "house" in served.answer.lower()
    assert served.server.rpc("vision_op_calls")[0]["attend"] >= 12
    assert_shows(served.server.log, blocks(page("vision.md"), "text")[0])


def test_one_request_gets_every_layer_checked(served):
    code, report = toy_json("report", served.trace)
    assert (code, report["verdict"], report["errors"], report["dropped"]) == (0, "rounding", 0, 0)
    kinds = [layer["kind"] for layer in report["layers"] if layer["checks"]]
    assert kinds == ["vision"] * 12 + ["decoder"] * 30
    assert any("decode" in layer["phases"] for layer in report["layers"])
    assert [part["verdict"] for part in report["parts"]] == ["rounding"] * (30 * 5 + 4)


def test_the_runbook_works_as_shown(served):
    for example in examples("production.md"):
        example.check(served.trace.parent, served.server.http.base_url.port)
        served.server.rpc("vllm_toy_flush")


def test_a_clean_shutdown_flushes(served):
    """The last, since it stops the server."""

    def uncounted():
        trace = load_trace(served.trace)
        return len(trace.findings) - trace.runs[0].status.verdicts["rounding"]

    served.server.rpc("write_counters_only_when_flushed")
    served.server.complete("Once upon a time", vllm_xargs={"vllm_toy_check": 1})
    served.server.rpc("wait_for_checks")  # A busy machine needs longer than a shutdown has.
    assert uncounted() > 0
    served.server.stop()
    assert uncounted() == 0
