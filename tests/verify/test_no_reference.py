"""Models without a reference, whose engine is compared with itself. ChatGLM is one."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import transformers

import vllm_toy
from tests.support.chatglm import write_chatglm
from tests.support.traces import toy, toy_json
from tests.verify import inconsistent
from tests.verify.engines import SHORT, engine
from tests.verify.fake_server import Fake, listening
from vllm_toy.demo.inputs import house
from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.reference.model import Generate
from vllm_toy.reference.source import NoReference, Source
from vllm_toy.reference.without_model import CheckpointWithoutModel
from vllm_toy.results.report import RequestResult, conclude, nothing_checked
from vllm_toy.results.skipped import Reason
from vllm_toy.trace.engine_runs import EngineRun, RecordedRun
from vllm_toy.verification.engines import verify_in_engines
from vllm_toy.verification.exchange import Limits
from vllm_toy.verification.launching import EngineJob
from vllm_toy.verification.workload.plan import build_workload

SMALL = ["--quick", "--max-model-len", 256, "--max-num-seqs", 4, "--gpu-memory-utilization", 0.1]
AGREED = ("decode with prefill", "crowded with alone", "cached with fresh")
DECODE = "Decode disagrees with prefill"


@pytest.fixture(autouse=True)
def _logs(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture(scope="module")
def chatglm(tmp_path_factory):
    return write_chatglm(tmp_path_factory.mktemp("chatglm"))


def evidence(found):
    return " ".join(found.outputs.evidence)


@pytest.mark.engine
class TestOneEngine:
    @pytest.fixture(scope="class")
    def llm(self, chatglm):
        with engine(chatglm) as llm:
            yield llm

    @pytest.fixture(params=["prompt logprobs", "none"])
    def _with_and_without_prompt_logprobs(self, request, monkeypatch):
        why = "they would be fatal" if request.param == "none" else None
        target = "vllm_toy.integration.verify_calls.why_no_prompt_logprobs"
        monkeypatch.setattr(target, lambda *_: why)

    def test_agreement_is_no_pass_and_the_parts_around_the_model_are_judged(self, llm):
        with inconsistent.rounding_differently(llm):
            found = vllm_toy.verify(llm)
        assert (found.verdict, conclude(found).exit_code) == ("unchecked", 3), str(found)
        for words in (*AGREED, "chunked with plain", "has no 'chatglm' model", "no pass"):
            assert words in evidence(found)
        verdicts = {part.name: part.verdict for part in found.parts}
        assert verdicts["sampler"] == verdicts["tokenizer"] == "rounding"
        assert not found.skipped_for(Reason.JUDGING_FAILED)

    @pytest.mark.usefixtures("_with_and_without_prompt_logprobs")
    @pytest.mark.parametrize(
        ("fault", "words", "agreeing"),
        [
            ("in_decode", DECODE, "prefill with prefill"),
            ("in_the_cache", "with a cached prefix disagrees", "decode with prefill"),
            ("in_the_batch", "in a batch disagrees", "cached with fresh"),
        ],
    )
    def test_a_bug_says_which_two_runs_disagree(self, llm, fault, words, agreeing):
        with getattr(inconsistent, fault)(inconsistent.attention_layers(llm)[0]):
            found = vllm_toy.verify(llm, quick=True)
        assert (conclude(found).exit_code, found.outputs.causes) == (1, ("inconsistent",))
        assert words in found.outputs.evidence[0]
        assert agreeing in evidence(found).partition("do not disagree grossly")[2]

    def test_nan_is_a_bug_though_both_runs_have_it(self, llm):
        with inconsistent.not_finite(inconsistent.attention_layers(llm)[1]):
            found = vllm_toy.verify(llm, SHORT)
        assert (found.verdict, found.outputs.causes) == ("bug", ("non_finite",))


@pytest.mark.engine
def test_a_reference_that_fails_only_when_it_runs(checkpoint):
    fails = mock.patch.object(Generate, "output", side_effect=NoReference("it cannot run"))
    with engine(checkpoint("llama")) as llm, fails:
        with inconsistent.in_decode(inconsistent.attention_layers(llm)[0]):
            faulty = vllm_toy.verify(llm, quick=True)
        sound = vllm_toy.verify(llm, iter(SHORT))
    assert (faulty.verdict, DECODE in evidence(faulty)) == ("bug", True)
    assert (sound.verdict, sound.why_no_reference) == ("unchecked", "it cannot run")
    assert "crowded with alone" in evidence(sound)


@pytest.mark.engine
@pytest.mark.thorough
@pytest.mark.usefixtures("_warm_engines")
def test_a_recording_is_judged_without_the_engine(chatglm, tmp_path):
    faulty = ["--worker-extension-cls", "tests.verify.inconsistent.WrongInDecode"]
    code, out, err = toy("verify", chatglm, *SMALL, *faulty, "--record", tmp_path / "recording")
    assert (code, "may show a bug, but cannot pass" in out) == (3, True), out + err
    page = tmp_path / "page.html"
    code, report = toy_json("verify", chatglm, "--recorded", tmp_path / "recording", "--html", page)
    assert (code, report["outputs"]["causes"]) == (1, ["inconsistent"])
    assert DECODE in page.read_text()


@pytest.mark.engine
@pytest.mark.thorough
@pytest.mark.usefixtures("_warm_engines")
def test_the_command_starts_another_engine_if_the_reference_fails_late(checkpoint, tmp_path):
    folder = checkpoint("llama")
    faulty = ["--worker-extension-cls", "tests.verify.inconsistent.WrongInDecode"]
    with mock.patch.object(Generate, "output", side_effect=NoReference("it cannot run")):
        code, out, _ = toy("verify", folder, *SMALL, *faulty)
        assert (code, DECODE in out, "it cannot run" in out) == (1, True, True)
        assert toy("verify", folder, *SMALL, "--record", tmp_path / "recording")[0] == 0
        code, out, _ = toy("verify", folder, "--recorded", tmp_path / "recording")
    assert (code, "--no-reference" in out) == (3, True)


def test_a_server_is_compared_with_itself(chatglm, checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"))

    def repeats_its_first_row(number, body, choice):
        rows = choice["logprobs"]["top_logprobs"]
        rows[:] = rows[:1] * len(rows)

    cards = [{"id": "served", "max_model_len": 64}]
    sound = Fake(model, cards=cards)
    with listening(sound) as url:
        code, out, err = toy("verify", chatglm, "--url", url)
    assert (code, "decode with prefill" in out) == (3, True), out + err
    assert not any("prompt_logprobs" in body for body in sound.bodies)
    with listening(Fake(model, cards=cards, spoil=repeats_its_first_row)) as url:
        code, out, _ = toy("verify", checkpoint("llama"), "--url", url, "--no-reference")
    assert (code, DECODE in out, "not to blame" in out) == (1, True, False)


def test_a_restart_that_agrees_with_itself_is_a_cure():
    def judge(recorded, save):
        is_cached = "--no-enable-prefix-caching" not in recorded.run.flags
        verdict = Verdict.BUG if is_cached else Verdict.UNCHECKED
        found = nothing_checked("model", "cpu", "bfloat16", "it is unknown")
        return replace(
            found, outputs=Finding(verdict), requests=(RequestResult("a", verdict, 9, ()),)
        )

    def launch(job, how):
        switches = () if job.flags else ("prefix_caching",)
        return RecordedRun(
            EngineRun("model", flags=job.flags, switches=switches), Path("/nonexistent")
        )

    narrowed = verify_in_engines(EngineJob("model"), launch, judge, None, True, ()).narrowed
    assert [trial.change for trial in narrowed.cures] == ["--no-enable-prefix-caching"]


def test_a_prompt_that_attends_both_ways_is_not_compared(checkpoint, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"))
    with listening(Fake(model)) as url:
        code, out, _ = toy("verify", write_chatglm(tmp_path, prefix_lm=True), "--url", url)
    assert (code, "compared with itself" in out) == (3, False)


def test_an_unknown_models_sizes_come_from_its_language_model(chatglm, tmp_path):
    nested = {"model_type": "inner", "vocab_size": 300, "sliding_window": 24, "is_causal": True}
    config = {"model_type": "unheard_of", "llm_config": nested, "quantization_config": {"a": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = CheckpointWithoutModel(Source(str(tmp_path), tokenizer=str(chatglm))).config
    assert (found.model_type, found.vocab_size, found.sliding_window) == ("unheard_of", 300, 24)


def test_a_picture_that_transformers_cannot_prepare_is_refused_for_that(tmp_path):
    (write_chatglm(tmp_path) / "preprocessor_config.json").write_text("{}")
    checkpoint = CheckpointWithoutModel(Source(str(tmp_path)))
    with pytest.raises(InputError, match="transformers has no processor"):
        build_workload(checkpoint, Limits(256), images=[house(32, 32)], quick=True)
