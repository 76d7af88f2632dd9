"""Shadow mode on a whole model, at the default budget, under the operator's control."""

import contextlib
import itertools
import json
import os
import signal
import time
from unittest import mock

import numpy as np
import pytest

from scripts.benchmarks.whole_model.planting import PLANTER, planted
from tests.support.in_process import in_process
from tests.support.inputs import random_tokens
from tests.support.traces import toy, toy_json
from vllm_toy.shadow.model import start
from vllm_toy.shadow.model.launcher import ReferenceProcess

OPTIONS = {"dtype": "bfloat16", "worker_extension_cls": PLANTER}
SEEDS = itertools.count()


def generate(llm, tokens=8, seeds=None, **options):
    from vllm import SamplingParams

    seeds = seeds or list(itertools.islice(SEEDS, 8))
    prompts = [{"prompt_token_ids": random_tokens(12 + seed % 9, seed)} for seed in seeds]
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, seed=seeds[0], **options)
    return llm.generate(prompts, params, use_tqdm=False)


def ask(llm):
    (output,) = generate(llm, seeds=[next(SEEDS)], extra_args={"vllm_toy_check": 1})
    llm.collective_rpc("vllm_toy_flush")
    return output.request_id


def status(llm):
    return llm.collective_rpc("vllm_toy_status")[0]


def wrong(report, key="parts"):
    return {x["name"]: x["causes"][0] for x in report[key] if x["verdict"] == "bug"}


def serve_until(llm, condition):
    """With no lull, and no flush. Each round also earns the budget of half a second."""
    for _ in range(600):
        generate(llm)
        llm.collective_rpc(lambda worker: worker.vllm_toy_session._context.budget.earn(0.5))
        if condition(status(llm)):
            return
    pytest.fail(f"it never happened: {status(llm)}")


@contextlib.contextmanager
def shadowed(folder, trace, shadow=None, **options):
    settings = {"replace": False, "shadow": trace, "shadow_model": True} | (shadow or {})
    with in_process(folder, toy=settings, **OPTIONS | options) as llm:
        yield llm


class TestOneEngine:
    """In this order, since a trace keeps what earlier tests did."""

    @pytest.fixture(scope="class")
    def trace(self, tmp_path_factory):
        return tmp_path_factory.mktemp("trace")

    @pytest.fixture(scope="class")
    def llm(self, checkpoint, trace):
        with shadowed(checkpoint("qwen3"), trace) as llm:
            yield llm

    def test_a_short_job_is_judged_once_the_engine_is_idle(self, llm, trace):
        generate(llm)
        deadline = time.monotonic() + 120
        while not status(llm)["part_tokens"] and time.monotonic() < deadline:
            time.sleep(0.1)
        assert status(llm)["part_tokens"]
        llm.collective_rpc("vllm_toy_flush")
        code, report = toy_json("report", trace)
        assert (code, report["errors"]) == (0, 0)
        assert [part["verdict"] for part in report["parts"]] == ["rounding"] * 14
        assert report["parts"][0]["name"] == "model.embed_tokens"

    def test_a_pause_stops_all_checks_and_checks_change_no_token(self, llm, trace):
        def run():
            llm.reset_prefix_cache()
            (output,) = generate(llm, 20, seeds=[1], logprobs=1)
            llm.collective_rpc("vllm_toy_flush")
            counts = status(llm)
            made = counts["verdicts"]["rounding"], counts["part_tokens"]
            return output.outputs[0].token_ids, output.outputs[0].cumulative_logprob, made

        assert toy("control", trace, "--pause")[0] == 0
        paused = run()
        assert run() == paused
        assert toy("control", trace, "--resume", "--budget", "all")[0] == 0
        checked = run()
        assert toy("control", trace, "--budget", "0.03")[0] == 0
        assert checked[:2] == paused[:2]
        assert checked[2][1] - paused[2][1] == 13 + 19

    def test_a_request_is_checked_in_full_if_the_operator_allows(self, llm, trace):
        ask(llm)
        assert toy("control", trace, "--requests", 1)[0] == 0
        request_id = ask(llm)
        ask(llm)
        assert status(llm)["asked"] == {"not_allowed": 1, "accepted": 1, "over_rate": 1}
        code, report = toy_json("report", trace, "--request", request_id)
        assert code == 0
        assert all(layer["checks"] >= 8 for layer in report["layers"])
        assert {part["verdict"] for part in report["parts"]} == {"rounding"}
        assert toy("report", trace, "--request", "never sent")[0] == 3

    def test_no_token_id_is_stored(self, trace):
        prompt = random_tokens(13, 1)[:4]  # It was checked in full.
        spellings = [np.array(prompt, dtype).tobytes() for dtype in ("<i4", "<i8")]
        spellings.append(json.dumps(prompt, separators=(",", ":"))[1:-1].encode())
        stored = b"".join(path.read_bytes() for path in trace.rglob("*") if path.is_file())
        assert not any(spelling in stored for spelling in spellings)

    def test_a_fault_in_one_mlp_is_found(self, llm, trace):
        with planted(llm, "in_decode_only", "model.layers.1.mlp"):
            serve_until(llm, lambda counts: "bug" in counts["part_verdicts"])
        llm.collective_rpc("vllm_toy_flush")
        code, report = toy_json("report", trace)
        assert (code, wrong(report), wrong(report, "layers")) == (
            1,
            {"model.layers.1.mlp": "gain"},
            {},
        )

    def test_a_sweep_finds_a_fault_in_decode_attention(self, llm, trace, monkeypatch):
        monkeypatch.setattr("vllm_toy.shadow.decoder.planner._CHECKS_PER_STEP", {})
        with planted(llm, "softmax_scale_in_decode", "model.layers.0.self_attn"):
            serve_until(llm, lambda counts: "bug" in counts["verdicts"])
        llm.collective_rpc("vllm_toy_flush")
        report = toy_json("report", trace)[1]
        assert wrong(report, "layers") == {"model.layers.0.self_attn.attn": "scale"}

    def test_serving_outlives_the_reference_and_another_takes_its_place(self, llm, trace):
        def sender(worker):
            return worker.vllm_toy_session.model_check.sender

        before = (next(trace.glob("run-*")) / "passes.jsonl").read_bytes()
        os.kill(llm.collective_rpc(sender)[0].process.pid, signal.SIGKILL)
        serve_until(llm, lambda counts: not counts["references"])
        assert llm.collective_rpc(sender)[0].wait_until_ready(300)
        # Paying for its start would take minutes of serving. Another budget has no debts.
        assert toy("control", trace, "--budget", "0.04")[0] == 0
        judged = status(llm)["part_tokens"]
        serve_until(llm, lambda counts: counts["part_tokens"] > judged)
        assert (next(trace.glob("run-*")) / "passes.jsonl").read_bytes().startswith(before)
        assert status(llm)["errors"] == 0

    def test_a_full_disk_is_counted_and_loses_nothing_that_was_written(self, llm, trace):
        passes = next(trace.glob("run-*")) / "passes.jsonl"
        before = toy_json("report", trace)[1]["parts"]
        kept = passes.rename(passes.with_name("kept"))
        passes.symlink_to("/dev/full")
        try:
            serve_until(llm, lambda counts: counts["part_unrecorded"])
        finally:
            kept.replace(passes)
        after = toy_json("report", trace)[1]["parts"]
        assert all(a["checks"] >= b["checks"] > 0 for a, b in zip(after, before, strict=True))
        judged = status(llm)["part_tokens"]
        serve_until(llm, lambda counts: counts["part_tokens"] > judged)

    def test_new_weights_end_it_and_attention_is_still_checked(self, llm, trace):
        llm.collective_rpc(lambda worker: worker.get_model().load_weights([]))
        checks = status(llm)["verdicts"]["rounding"]
        assert toy("control", trace, "--budget", "all")[0] == 0
        generate(llm, 2)
        assert status(llm)["verdicts"]["rounding"] > checks
        assert "weights were updated" in toy("report", trace)[1]


def test_along_a_path_the_part_is_found_by_a_fit(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(start, "calls_every_module", lambda config: False)
    with shadowed(checkpoint("llama"), tmp_path, {"shadow_budget": "all"}) as llm:
        generate(llm)
        code, report = toy_json("report", tmp_path)
        assert (code, {part["verdict"] for part in report["parts"]}) == (0, {"rounding"})
        with planted(llm, "undivided", "model.layers.0.mlp"):
            generate(llm, 2)
    assert list(wrong(toy_json("report", tmp_path)[1])) == ["model.layers.0.mlp"]


@pytest.mark.parametrize(
    ("family", "with_state"),
    [
        ("bloom", 2),  # transformers adds the residual inside the MLP, and vLLM after it.
        pytest.param("qwen3_next", 3, marks=pytest.mark.thorough),
        pytest.param("deepseek_v3", 2, marks=pytest.mark.thorough),
        *(
            pytest.param(family, 0, marks=pytest.mark.thorough)
            for family in ("olmo2", "phi3", "qwen2", "gpt_neox", "cohere", "opt", "qwen2_moe")
        ),
    ],
)
def test_other_families_pass_and_list_their_parts_with_state(
    checkpoint, tmp_path, family, with_state
):
    with shadowed(checkpoint(family), tmp_path, {"shadow_budget": "all"}) as llm:
        generate(llm)
    # Three of Qwen3-Next's four layers are linear, and count against its coverage.
    code, report = toy_json("report", tmp_path, "--min-coverage", 0.25)
    unchecked = [part for part in report["parts"] if part["verdict"] != "rounding"]
    assert (code, report["errors"], len(unchecked)) == (0, 0, with_state), unchecked
    assert len(report["parts"]) > 10


@pytest.mark.parametrize(
    ("shadow", "options", "why"),
    [
        ({}, {"load_format": "dummy"}, "weights are dummies"),
        ({"shadow_model": False}, {}, "--no-toy-shadow-model"),
        pytest.param(
            {"shadow_max_memory": "20M"}, {}, "--toy-shadow-max-memory", marks=pytest.mark.thorough
        ),
    ],
)
def test_without_a_reference_the_report_says_why(checkpoint, tmp_path, shadow, options, why):
    with shadowed(checkpoint("qwen3"), tmp_path, shadow, **options) as llm:
        generate(llm)
    code, text, _ = toy("report", tmp_path)
    assert (code, [x["name"] for x in toy_json("report", tmp_path)[1]["parts"]]) == (0, ["sampler"])
    assert why in " ".join(text.split())


def test_one_wrong_token_is_a_bug_after_the_deciding_runs(checkpoint, tmp_path):
    with shadowed(checkpoint("qwen3"), tmp_path, {"shadow_budget": "all"}) as llm:
        generate(llm, 2)
        with planted(llm, "one_row_in_fifty", "model.layers.1.mlp"):
            generate(llm, 20, seeds=[next(SEEDS)])
    assert list(wrong(toy_json("report", tmp_path)[1])) == ["model.layers.1.mlp"]


def test_the_reference_reads_its_weights_before_the_engine_has_a_model(checkpoint, tmp_path):
    folder = checkpoint("qwen3")
    with (
        mock.patch.object(
            ReferenceProcess, "preload", autospec=True, side_effect=ReferenceProcess.preload
        ) as preload,
        shadowed(folder, tmp_path),
    ):
        preload.assert_called_once()
        assert preload.call_args.args[1].source.model == str(folder)


@pytest.mark.thorough
def test_an_error_in_reading_early_is_logged_and_costs_no_check(checkpoint, tmp_path):
    with (
        mock.patch.object(ReferenceProcess, "preload", side_effect=ZeroDivisionError),
        mock.patch("vllm_toy.log.logger.exception") as logged,
        shadowed(checkpoint("qwen3"), tmp_path) as llm,
    ):
        logged.assert_called_once()
        assert llm.collective_rpc(lambda x: x.vllm_toy_session.model_check is not None) == [True]
