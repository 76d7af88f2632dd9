"""`vllm-toy verify --url` against a real server, of another vLLM release and platform."""

from tests.support.traces import toy_json


def test_a_sound_server_passes_and_one_with_other_settings_does_not(decoder, checkpoint):
    command = ["verify", checkpoint("mistral"), "--url", decoder.server.http.base_url]
    code, report = toy_json(*command, "--max-num-batched-tokens", 128)
    assert (code, report["verdict"]) == (0, "rounding"), report["summary"]
    assert any("chunked prefill" in request["traits"] for request in report["requests"])
    code, report = toy_json(*command, "--hf-overrides", '{"hidden_act": "relu"}')
    assert (code, report["outputs"]["verdict"]) == (1, "bug")
