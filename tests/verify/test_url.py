"""`--url`, against servers that misbehave. tests/gaudi has it against a real one."""

import copy
import json
import socket
import time

import pytest
import transformers

from scripts.benchmarks.sampler import Sampler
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
    assert "small errors of the sampler's temperature" in out
    assert not any("prompt_logprobs" in body for body in fake.bodies)
    assert "my-key" not in out + err
    assert {(x["model"], x["repetition_penalty"]) for x in fake.bodies} == {("served", 1)}


@pytest.mark.parametrize(
    ("fault", "cause"), [("no top_k", "truncation"), ("always the likeliest", "always_likeliest")]
)
def test_a_wrong_sampler_shows_in_the_top_logprobs(ask, model, fault, cause):
    code, out, _ = ask(Fake(model, sampler=Sampler(fault)), "--json")
    report = json.loads(out)
    assert (code, report["first"], report["outputs"]["verdict"]) == (1, "sampler", "rounding")
    assert cause in report["parts"][-1]["causes"]


def test_a_server_with_drafts_gets_no_setting_that_kills_gaudis(ask, model):
    fake = Fake(model, metrics="vllm:spec_decode_num_drafts_total 3.0")
    code, out, _ = ask(fake)
    assert (code, "takes --stress" in out) == (0, True)
    assert {(x["temperature"], x["frequency_penalty"]) for x in fake.bodies} == {(0, 0)}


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
    code, out, _ = ask(Fake(model, **faults), "--dtype", "float32", "--prompt-logprobs")
    assert (code, "beyond the top 6" in out, words in out) == (0, True, True)


@pytest.mark.parametrize(
    ("faults", "flags", "words"),
    [
        ({"key": "secret"}, [], "401: set OPENAI_API_KEY"),
        ({"cap": 0}, [], "--max-logprobs 20"),
        ({"refuses": "logprobs"}, [], "logprobs is not supported"),
        ({"refuses": "logprobs", "reason": "is not JSON compliant: nan"}, [], "hold NaN"),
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


def test_prompt_logprobs_are_judged_on_request(ask, model):
    def positions(*flags):
        code, out, _ = ask(Fake(model), "--json", *flags)
        assert code == 0
        return {min(request["positions"]) for request in json.loads(out)["requests"]}

    assert positions("--prompt-logprobs") == {0}
    assert max(positions()) > 10


def one_token(number, body, choice):
    for listed in choice["logprobs"].values():
        del listed[1:]


def null_in_decode(number, body, choice):
    rows = choice["logprobs"]["top_logprobs"]
    rows[1:] = [None] * len(rows[1:])


def all_null(number, body, choice):
    if number > 1:
        choice["logprobs"]["top_logprobs"] = [None] * body["max_tokens"]


def best_alone_in_decode(number, body, choice):
    rows = choice["logprobs"]["top_logprobs"]
    rows[1:] = [dict([next(iter(row.items()))]) for row in rows[1:]]


def foreign_token(number, body, choice):
    if number == 3:
        choice["logprobs"]["tokens"][0] = "token_id:99999"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (one_token, "fewer tokens"),
        (null_in_decode, "lacks logprobs"),
        (all_null, "lacks logprobs"),
        (best_alone_in_decode, "lacks logprobs"),
        (foreign_token, "outside the checkpoint's vocabulary"),
        (lambda number, *_: 400 * (number == 3), "answered 400"),
    ],
)
def test_a_reply_with_less_than_was_asked_bars_a_pass(ask, model, spoil, words):
    code, out, _ = ask(Fake(model, spoil=spoil), "--allow-incomplete")
    assert (code, words in out.splitlines()[0]) == (3, True), out


@pytest.mark.parametrize(("gain", "expected"), [(1.0, 3), (1.5, 1)])
@pytest.mark.parametrize(
    ("fail", "words"), [(lambda: 500, "answered 500"), (lambda: time.sleep(4), "stalled")]
)
def test_a_lost_server_is_left_alone_and_its_answers_count(ask, model, fail, words, gain, expected):
    fake = Fake(model, gain=gain, spoil=lambda number, *_: number == 3 and fail())
    code, out, _ = ask(fake, "--timeout", 2)
    assert (code, len(fake.bodies)) == (expected, 3)
    assert words in out
    assert "while it ran 'one token'" in out


def test_a_server_that_narrows_float32_has_lost_precision(ask, model):
    code, out, _ = ask(Fake(copy.deepcopy(model).bfloat16()), "--dtype", "float32", "--json")
    report = json.loads(out)
    assert (code, report["verdict"], report["reach"]["noise"]) == (0, "precision_loss", "bfloat16")


def test_masked_tokens_are_not_missed(ask, model):
    masked = list(range(100, 200))
    assert ask(Fake(model, masked=masked), "--masked-token-ids", *masked)[0] == 0
    assert ask(Fake(model, masked=masked))[0] == 1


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
