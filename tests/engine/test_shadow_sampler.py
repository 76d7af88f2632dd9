"""Shadow mode's check of the sampler, without a reference for the model."""

import contextlib
import re
from unittest import mock

import pytest
import safetensors.torch
import torch

from tests.support.checkpoints import write_decoder
from tests.support.draws import MIXED, PENALISED, distort, generate
from tests.support.engines import offline
from tests.support.in_process import in_process, load_model_class
from tests.support.traces import toy, toy_json
from vllm_toy.shadow import sampler
from vllm_toy.trace.recording import read_draws
from vllm_toy.verification.collector import Collector

ASKS = {"extra_args": {"vllm_toy_check": 1}}


@contextlib.contextmanager
def shadowed(folder, trace, shadow=None, **options):
    settings = {"replace": False, "shadow": trace, "shadow_requests": 100} | (shadow or {})
    with in_process(folder, settings, enforce_eager=True, **options) as llm:
        yield llm


def session(llm):
    return llm.collective_rpc(lambda worker: worker.vllm_toy_session)[0]


def status(llm):
    llm.collective_rpc("vllm_toy_flush")
    return session(llm).checker.status


def set_credit(llm, seconds):
    """Give the sampler's account this much, and keep it so."""
    budget = session(llm)._context.budget
    budget._credit["sampler"] = budget._limits["sampler"] = seconds


def sampler_of(report):
    return next(part for part in report["parts"] if part["name"] == "sampler")


def test_a_sound_server_with_mixed_settings_and_shared_seeds_passes(checkpoint, tmp_path):
    with shadowed(checkpoint("llama"), tmp_path) as llm:
        set_credit(llm, -1000)
        generate(llm, MIXED, 8)
        assert status(llm).sampler_tokens == 0
        code, report = toy_json("report", tmp_path)
        assert (code, sampler_of(report)["verdict"]) == (0, "unchecked")

        set_credit(llm, 1000)
        generate(llm, MIXED, 60)
        for _ in range(8):
            generate(llm, [{"seed": 3}] * 8, 12)
        counted = status(llm)
    assert (counted.errors, counted.sampler_skipped, counted.sampler_causes) == (0, {}, {})
    code, report = toy_json("report", tmp_path)
    part = sampler_of(report)
    assert (code, part["verdict"], part["rows"]) == (0, "rounding", counted.sampler_tokens)
    assert part["rows"] >= 4 * (60 + 8 * 12)
    idle = " ".join(each["what"] for each in report["not_exercised"])
    assert ("min_p" in idle, "top_k" in idle, "grammar" in idle) == (True, False, False)
    assert "Only attention and the sampler were checked" in report["summary"]

    # The sampler alone earns no pass.
    (records,) = tmp_path.glob("*/records.jsonl")
    records.write_text("")
    code, report = toy_json("report", tmp_path, "--min-coverage", 0, "--allow-incomplete")
    assert (code, sampler_of(report)["verdict"]) == (3, "rounding")


@pytest.mark.parametrize(
    ("change", "at_most"),
    [
        pytest.param(lambda x: 1000 * x, 100, id="always the likeliest"),
        pytest.param(torch.zeros_like, 200, id="uniform"),
        pytest.param(lambda x: x / 1.2, 4000, id="a fifth too hot", marks=pytest.mark.thorough),
    ],
)
def test_wrong_probabilities_are_caught(checkpoint, tmp_path, monkeypatch, change, at_most):
    with shadowed(checkpoint("llama"), tmp_path) as llm:
        set_credit(llm, 1000)
        distort(monkeypatch, llm, change)
        for _ in range(at_most // 100):
            generate(llm, [{"temperature": 1}] * 4, 25)
            if status(llm).sampler_causes:
                break
    code, report = toy_json("report", tmp_path)
    assert (code, report["first"]) == (1, "sampler")
    assert "bug" not in {layer["verdict"] for layer in report["layers"]}


def test_a_bug_names_its_request_and_no_token_id(tmp_path, monkeypatch):
    model, trace = tmp_path / "model", tmp_path / "trace"
    write_decoder(model, "llama", vocab_size=30_000)
    named = [21_347, 22_891, 27_563]
    settings = PENALISED | {"logit_bias": {named[0]: 1}, "allowed_token_ids": named} | ASKS
    monkeypatch.setattr(sampler, "logger", log := mock.Mock())
    with shadowed(model, trace) as llm:
        (sound,) = generate(llm, [settings], 6, detokenize=False)
        distort(monkeypatch, llm, lambda logits: -100 * logits)
        (wrong,) = generate(llm, [settings], 6, detokenize=False)
        (free,) = generate(llm, [{"temperature": 0} | ASKS], 12, detokenize=False)
        counted = status(llm)

    code, report = toy_json("report", trace, "--request", sound.request_id)
    assert (code, sampler_of(report)["verdict"], sampler_of(report)["rows"]) == (0, "rounding", 6)
    assert toy_json("report", trace, "--request", wrong.request_id)[1]["first"] == "sampler"
    code, out, _ = toy("report", trace)
    assert (code, counted.sampler_tokens) == (1, 24)
    logged = [call.args[0] % call.args[1:] for call in log.error.call_args_list]
    assert len(logged) == len(counted.sampler_causes)
    assert "found a bug in sampler" in logged[0]

    ids = {*named, *(token for token in free.outputs[0].token_ids if token > 10_000)}
    texts = [out, *logged, *(path.read_text() for path in trace.glob("*/*.json*"))]
    numbers = {x for text in texts for x in re.findall(r"(?<![\d.])\d\d,?\d{3}(?![\d.])", text)}
    assert not ids & {int(number.replace(",", "")) for number in numbers}
    for path in trace.glob("*/*.safetensors"):
        integers = [
            x for x in safetensors.torch.load_file(path).values() if not x.is_floating_point()
        ]
        assert all(x.max() < 10_000 for x in integers)


def test_a_sampler_that_cannot_be_judged_is_listed(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_toy.integration.draws.entry_points", lambda group: ["theirs"])
    with shadowed(checkpoint("llama"), tmp_path) as llm:
        generate(llm, [PENALISED], 4)
        status(llm)
    code, out, _ = toy("report", tmp_path)
    assert (code, "the sampler, because custom logits processors" in out) == (0, True)


@pytest.mark.thorough
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_one_of_two_ranks_judges_each_token_once_also_while_verify_records(
    checkpoint, tmp_path, split
):
    toy_settings = {"replace": False, "shadow": tmp_path / "trace", "shadow_budget": "all"}
    options = {split: 2, "enforce_eager": True, "max_num_batched_tokens": 32}
    load_model_class(checkpoint("llama"))
    with offline(checkpoint("llama"), toy_settings, **options) as llm:
        collector = Collector(
            lambda name, *args: llm.collective_rpc(name, args=args), tmp_path, None
        )
        collector.start()
        generate(llm, MIXED[:3], 6)
        collector.stop()
        llm.collective_rpc("vllm_toy_flush")
    recorded = [each for line in read_draws(tmp_path) for each in line.evidence]
    assert [(x.skipped, x.violations) for x in recorded] == [(None, ())] * 18
    code, report = toy_json("report", tmp_path / "trace")
    assert (code, sampler_of(report)["verdict"], sampler_of(report)["rows"]) == (0, "rounding", 18)
