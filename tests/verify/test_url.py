"""`--url`, against servers that misbehave. tests/gaudi has it against a real one."""

import json
import socket

import pytest
import transformers

from tests.support.traces import toy
from tests.verify.fake_server import Fake, listening

LORA = [{"id": "base"}, {"id": "tuned", "parent": "base"}]


@pytest.fixture(scope="module")
def model(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"))


@pytest.fixture
def ask(checkpoint, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(fake, *flags, path=""):
        with listening(fake) as url:
            return toy("verify", checkpoint("llama"), "--url", url + path, *flags)

    return run


def test_a_sound_server_passes_with_its_caveats(ask, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "my-key")
    fake = Fake(model, key="my-key")
    code, out, err = ask(fake, path="/v1/")
    assert code == 0, out + err
    for words in ("A small fault can hide", "taken to be bfloat16 (--dtype)", "model is served"):
        assert words in out
    assert "my-key" not in out + err
    assert {(x["model"], x["temperature"], x["repetition_penalty"]) for x in fake.bodies} == {
        ("served", 0, 1)
    }


def test_a_missing_logit_scale_is_found_though_the_tokens_are_right(ask, model):
    code, out, _ = ask(Fake(model, gain=1.02), "--dtype", "float32", "--json")
    assert (code, json.loads(out)["outputs"]["causes"]) == (1, ["gain"])


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ({"cap": 6, "refuses": "prompt_logprobs"}, "prompt_logprobs is not supported"),
        (
            {"cap": 6, "cuts_silently": True, "ignores": "prompt_logprobs"},
            "ignores prompt_logprobs",
        ),
    ],
)
def test_fewer_logprobs_are_used_and_the_rest_listed(ask, model, faults, words):
    code, out, _ = ask(Fake(model, **faults), "--dtype", "float32")
    assert (code, "beyond the top 6" in out, words in out) == (0, True, True)


@pytest.mark.parametrize(
    ("faults", "flags", "words"),
    [
        ({"key": "secret"}, [], "401: set OPENAI_API_KEY"),
        ({"cap": 0}, [], "--max-logprobs 20"),
        ({"refuses": "logprobs"}, [], "logprobs is not supported"),
        ({"refuses": "prompt_logprobs", "reason": "is not JSON compliant: nan"}, [], "hold NaN"),
        ({"ignores": "logprobs"}, [], "returns no logprobs"),
        ({"ignores": "return_tokens_as_token_ids"}, [], "ignores return_tokens_as_token_ids"),
        ({"cards": "nonsense"}, [], "does not answer as vLLM does"),
        ({"cards": [{"id": "a"}, {"id": "b"}]}, [], "among its models: a, b"),
        ({}, ["-tp", "2"], "-tp has no effect on a running server"),
        ({}, ["--hf-overrides", "[]"], "--hf-overrides"),
        ({}, ["--narrow"], "cannot be restarted"),
    ],
)
def test_what_stops_it_is_explained(ask, model, faults, flags, words):
    code, out, err = ask(Fake(model, **faults), *flags)
    assert (code, out) == (2, "")
    assert words in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("faults", "flags", "words"),
    [
        ({"cards": LORA}, ["--served-model-name", "tuned"], "LoRA"),
        ({"metrics": 'vllm:cache_config_info{cache_dtype="int4"} 1.0'}, [], "int4"),
        ({}, ["--quantization", "awq"], "awq"),
    ],
)
def test_what_the_reference_cannot_follow_is_unchecked(ask, model, faults, flags, words):
    code, out, _ = ask(Fake(model, gain=2.0, **faults), *flags)
    assert (code, words in out) == (3, True)


def test_no_server(checkpoint):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        code, _, err = toy("verify", checkpoint("llama"), "--url", f"http://me:secret@{address}")
        assert (code, f"no answer from http://{address}" in err, "secret" in err) == (
            2,
            True,
            False,
        )
        assert "must start with http://" in toy("verify", "model", "--url", address)[2]
