"""Chats through the command: at a real server, under data parallelism, and from a recording."""

import json

import pytest

from tests.support.chats import TEMPLATE, chat, with_chats
from tests.support.engines import serve
from tests.support.traces import toy, toy_json

pytestmark = [pytest.mark.engine, pytest.mark.thorough]
OWN_TEMPLATE = TEMPLATE.replace("[assistant]", "[bot]")
SMALL = ("--max-model-len", 512, "--max-num-seqs", 8, "--enforce-eager")


@pytest.fixture
def folder(checkpoint, tmp_path):
    return with_chats(checkpoint("llama"), tmp_path / "model")


@pytest.fixture
def requests(tmp_path):
    streamed = {"prompt": "Hi", "stream": True, "temperature": 0.8, "max_tokens": 3}
    path = tmp_path / "requests.json"
    path.write_text(json.dumps([chat(max_tokens=3, response="Hello"), streamed]))
    return path


def verdicts(report):
    return {part["name"]: part["verdict"] for part in report["parts"]}


def assert_text_is_right(code, report):
    assert code == 0, report
    assert verdicts(report)["tokenizer"] == verdicts(report)["detokenizer"] == "rounding"
    assert [answer["num_tokens"] for answer in report["served"]] == [5]


def test_a_server_with_its_own_template(folder, requests, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text(OWN_TEMPLATE)
    with serve(folder, tmp_path / "log", *SMALL, "--chat-template", template) as server:
        command = ("verify", folder, "--url", server.http.base_url, "--prompts", requests)
        code, report = toy_json(*command, "--chat-template", template)
        unaware, out, _ = toy(*command, "--quick")
    assert_text_is_right(code, report)
    gaps = {gap["what"]: gap["why"] for gap in report["unchecked"]}
    assert "--enable-auto-tool-choice" in gaps["a chat with tools"]
    [missed] = [what for what in gaps if what.startswith("the detokenizer")]
    assert ("texts of logprobs" in missed, "stop string" in missed) == (True, False)
    assert (unaware, "tokenizer (chat_template)" in out, "repeat that here" in out) == (
        1,
        True,
        True,
    )


@pytest.mark.usefixtures("_warm_engines")
def test_data_parallel_ranks_and_a_recording(folder, requests, tmp_path):
    flags = ("-dp=2", "--quick", "--chat-template", OWN_TEMPLATE, "--prompts", requests, *SMALL)
    assert toy("verify", folder, "--record", tmp_path / "recording", *flags)[0] == 0
    assert_text_is_right(*toy_json("verify", folder, "--recorded", tmp_path / "recording"))
