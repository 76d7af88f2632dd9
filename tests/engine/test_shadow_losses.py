"""A shadowed engine passes only on what it checked, whatever it loses on the way."""

import contextlib
import itertools
import os
import shlex
import shutil
import signal
import time
from unittest import mock

import pytest
import safetensors.torch

from scripts.benchmarks.whole_model.planting import planted
from tests.shadow.forked import shadowed
from tests.support.inputs import random_tokens
from tests.support.traces import toy, toy_json
from vllm_toy import html_report
from vllm_toy.demo.inputs import house
from vllm_toy.reference.source import NoReference, OwnError
from vllm_toy.shadow import session
from vllm_toy.shadow.model import launcher

ALL = {"shadow_budget": "all"}
SEEDS = itertools.count(1000)
MLP = "model.layers.1.mlp"


def send(llm, *prompts, asks=False, flush=True, tokens=4, **options):
    """Return the first request's id."""
    from vllm import SamplingParams

    prompts = prompts or [{"prompt_token_ids": random_tokens(40, next(SEEDS))}]
    extra = {"vllm_toy_check": 1} if asks else None
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0, extra_args=extra)
    outputs = llm.generate(list(prompts), params, use_tqdm=False, **options)
    if flush:
        llm.collective_rpc("vllm_toy_flush")
    return outputs[0].request_id


def status(llm):
    return llm.collective_rpc("vllm_toy_status")[0]


def reference_of(llm):
    return llm.collective_rpc(
        lambda worker: worker.vllm_toy_session.model_check.sender.process.pid
    )[0]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def outcome(trace, *flags):
    code, report = toy_json("report", trace, *flags)
    return code, report["summary"]


@contextlib.contextmanager
def full_disk(trace):
    """Every write of the run fails with ENOSPC. Renaming still works, as on a real full disk."""
    (run,) = trace.glob("run-*")
    names = ("records.jsonl", "passes.jsonl", "requests.jsonl", "status.json.part")
    with pytest.MonkeyPatch.context() as patch:
        real = os.open
        full = {str(run / name) for name in names}
        patch.setattr(os, "open", lambda x, *a, **k: real("/dev/full" if x in full else x, *a, **k))
        yield


def test_experts_pass_with_their_reach_and_a_fault_among_them_is_named(checkpoint, tmp_path):
    with shadowed(checkpoint("qwen3_moe"), tmp_path, ALL) as llm:
        send(llm, *({"prompt_token_ids": random_tokens(length, 1 + length)} for length in (30, 9)))
        code, report = toy_json("report", tmp_path)
        assert (code, {part["verdict"] for part in report["parts"]}) == (0, {"rounding"})
        reach = report["reach"]
        assert (reach["longest_request"], reach["widest_batch"]) == (33, 2)
        assert 0.5 < reach["experts_used"] <= 1
        assert "bfloat16" in reach["noise"]
        assert 0 < reach["max_logit_error"] < 1
        assert 0 < reach["max_attention_error"] < 1
        idle = {each["what"] for each in report["not_exercised"]}
        assert {"the prefix cache", "preemption"} <= idle
        toy("report", tmp_path, "--junit", xml := tmp_path / "out.xml")
        for text in (toy("report", tmp_path)[1], xml.read_text(), html_report(tmp_path).html):
            assert "had 33 tokens" in text
            assert "Not exercised: preemption" in text

        send(llm, {"prompt_token_ids": random_tokens(30, 31)})
        assert "Not exercised: the prefix cache" not in toy("report", tmp_path)[1]
        with planted(llm, "undivided", MLP):
            send(llm)
    code, report = toy_json("report", tmp_path)
    assert (code, report["whole_model"]["first"]) == (1, MLP)


def test_a_full_disk_hides_no_bug_and_each_start_earns_its_own_pass(checkpoint, tmp_path):
    with shadowed(checkpoint("qwen3"), tmp_path, ALL) as llm:
        send(llm)
        assert outcome(tmp_path)[0] == 0
        with full_disk(tmp_path), planted(llm, "undivided", MLP):
            send(llm)
            assert status(llm)["part_verdicts"]["bug"]
            assert outcome(tmp_path)[0] == 3
        wait_for(lambda: outcome(tmp_path)[0] == 1)  # With no further request.
    with shadowed(checkpoint("qwen3"), tmp_path) as llm:
        code, summary = outcome(tmp_path)
        assert (code, "from an earlier start" in summary) == (1, True)
        shutil.rmtree(min(tmp_path.glob("run-*"), key=lambda run: run.stat().st_mtime_ns))
        assert outcome(tmp_path)[0] == 3
        send(llm)
        assert outcome(tmp_path)[0] == 0
        assert "checking" in toy("control", tmp_path)[1]
    code, out, _ = toy("control", tmp_path)
    assert (code, "checking" in out) == (3, False)
    assert outcome(tmp_path)[0] == 0


def test_a_start_that_fails_does_not_pass_on_an_older_one(checkpoint, tmp_path, monkeypatch):
    attention_only = {"shadow_model": False}
    with shadowed(checkpoint("qwen3"), tmp_path, attention_only) as llm:
        send(llm)
    assert outcome(tmp_path)[0] == 0
    monkeypatch.setattr(session.Discovery, "of", lambda *_: 1 / 0)
    with shadowed(checkpoint("qwen3"), tmp_path, attention_only) as llm:
        send(llm)
    code, summary = outcome(tmp_path)
    assert (code, "newest start" in summary) == (3, True)


def test_a_deleted_directory_is_used_again_and_commands_are_quoted(
    checkpoint, tmp_path, monkeypatch
):
    logged = []
    monkeypatch.setattr("vllm_toy.log.logger.error", lambda text, *x, **_: logged.append(text % x))
    trace = tmp_path / "a b $(x)"
    with shadowed(checkpoint("qwen3"), trace, ALL) as llm:
        send(llm)
        trace.rename(tmp_path / "gone")
        trace.mkdir()
        send(llm)
        code, report = toy_json("report", trace)
        assert (code, {part["verdict"] for part in report["parts"]}) == (0, {"rounding"})
        assert toy("control", trace, "--requests", 3)[0] == 0
        with planted(llm, "softmax_scale_in_decode", "model.layers.0.self_attn"):
            send(llm)
    command = next(x for x in logged if "Reproduce it: " in x).partition("Reproduce it: ")[2]
    assert toy(*shlex.split(command)[1:])[0] == 1


def test_pending_checks_bar_only_their_request(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "_SHUTDOWN_SECONDS", 0.5)
    with shadowed(checkpoint("qwen3"), tmp_path) as llm:
        prompt = {"prompt_token_ids": random_tokens(40, 7)}
        first = send(llm, prompt, asks=True)
        again = send(llm, prompt, asks=True)
        assert outcome(tmp_path, "--request", first)[0] == 0
        code, summary = outcome(tmp_path, "--request", again)
        assert (code, "32 of 40 prompt tokens came from a cache" in summary) == (3, True)

        def ask_in_vain():
            os.kill(reference_of(llm), signal.SIGSTOP)
            request = send(llm, asks=True, flush=False)
            wait_for(lambda: toy_json("report", tmp_path, "--request", request)[1]["checks"] >= 16)
            assert (outcome(tmp_path, "--request", request)[0], outcome(tmp_path)[0]) == (3, 0)
            return request

        waiting = ask_in_vain()
        os.kill(reference_of(llm), signal.SIGCONT)
        wait_for(lambda: outcome(tmp_path, "--request", waiting)[0] == 0)
        dropped = ask_in_vain()
    code, report = toy_json("report", tmp_path)
    assert (code, report["whole_model"]["skipped"]) == (0, {"shutdown": 43})
    assert outcome(tmp_path, "--request", dropped)[0] == 3


def test_an_image_from_a_cache_is_no_full_check(checkpoint, tmp_path):
    prompt = {"prompt": "[IMG] What is this?", "multi_modal_data": {"image": house(112, 84)}}
    with shadowed(checkpoint("llava"), tmp_path) as llm:
        code, summary = outcome(tmp_path, "--request", send(llm, prompt, asks=True))
        assert (code, "of the language model's 13 parts" in summary) == (0, True)
        salted = send(llm, prompt | {"cache_salt": "new"}, asks=True)
        code, summary = outcome(tmp_path, "--request", salted, "--min-coverage", 0)
        assert (code, "1 of 1 images came from a cache" in summary) == (3, True)


def test_a_server_whose_requests_all_use_an_adapter_does_not_pass(
    checkpoint, tmp_path, monkeypatch
):
    from vllm_toy.integration.requests import Requests

    def with_adapter(self, new, admit=Requests._admit):
        request = admit(self, new)
        request.uses_lora = True
        return request

    monkeypatch.setattr(Requests, "_admit", with_adapter)  # The host has no LoRA kernels.
    with shadowed(checkpoint("qwen3"), tmp_path, ALL) as llm:
        adapted = send(llm)
        counts = status(llm)
        monkeypatch.undo()
        code, summary = outcome(tmp_path)
        send(llm)
        assert outcome(tmp_path)[0] == 0
        assert "LoRA" in outcome(tmp_path, "--request", adapted)[1]
    assert (code, "LoRA" in summary) == (3, True)
    assert (counts["references_wanted"], counts["part_verdicts"]) == (1, {})


def test_a_reference_that_stalls_is_replaced_and_one_that_keeps_dying_bars_a_pass(
    checkpoint, tmp_path, monkeypatch
):
    with shadowed(checkpoint("qwen3"), tmp_path, ALL) as llm:
        send(llm)
        stopped = reference_of(llm)
        os.kill(stopped, signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr(launcher, "_STALL_SECONDS", 0.5)
            # More than the pipe holds.
            send(llm, {"prompt_token_ids": random_tokens(250, 3)}, tokens=1)
        for _ in range(2):
            wait_for(lambda pid=stopped: reference_of(llm) != pid and status(llm)["references"])
            send(llm)
            assert outcome(tmp_path)[0] == 0
            os.kill(stopped := reference_of(llm), signal.SIGKILL)
        wait_for(lambda: status(llm)["references_lost"])
        send(llm)
        code, summary = outcome(tmp_path)
        assert (code, "died 3 times" in summary) == (3, True)


@pytest.mark.parametrize(("error", "code"), [(NoReference, 0), (OwnError, 3)])
def test_a_model_that_is_refused_at_once_is_listed_unless_the_error_is_ours(
    checkpoint, tmp_path, monkeypatch, error, code
):
    monkeypatch.setattr(
        "vllm_toy.shadow.model.process.ReferenceModel", mock.Mock(side_effect=error("planted"))
    )
    with shadowed(checkpoint("qwen3"), tmp_path) as llm:
        send(llm)
    found, out, _ = toy("report", tmp_path, "--max-errors", 1)
    assert (found, "because planted" in out) == (code, True)


def other_weights(folder):
    path = folder / "model.safetensors"
    tensors = {name: 1.5 * x for name, x in safetensors.torch.load_file(path).items()}
    return path, safetensors.torch.save(tensors, {"format": "pt"})


def rewrite_in_place(folder):
    """Size, inode and time of modification stay the same."""
    path, content = other_weights(folder)
    before = path.stat()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(folder):
    path, content = other_weights(folder)
    path.with_name("draft").write_bytes(content)
    path.with_name("draft").replace(path)


@pytest.mark.parametrize(
    ("change", "when"),
    [(rewrite_in_place, "serving"), (replace, "starting"), (shutil.rmtree, "restarting")],
)
def test_a_checkpoint_that_changes_is_no_bug_and_no_pass(
    checkpoint, tmp_path, monkeypatch, change, when
):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    trace = tmp_path / "trace"
    if when == "starting":
        discovery = session.Discovery.of
        monkeypatch.setattr(session.Discovery, "of", lambda *x: change(folder) or discovery(*x))
    with shadowed(folder, trace, ALL) as llm:
        (folder / "README.md").write_text("No reference reads this.")
        if when != "starting":
            send(llm)
            assert outcome(trace)[0] == 0
            change(folder)
        if when == "restarting":
            os.kill(reference_of(llm), signal.SIGKILL)
        send(llm)
    code, summary = outcome(trace)
    assert (code, "the checkpoint changed" in summary) == (3, True)


@pytest.mark.parametrize(("runs", "words"), [(False, "because planted"), (True, "13 of")])
def test_a_model_that_does_not_stay_in_memory_is_tried_before_serving(
    checkpoint, tmp_path, monkeypatch, runs, words
):
    monkeypatch.setattr("vllm_toy.shadow.model.process._KEPT_SHARE", 0)
    if not runs:
        refuse = mock.Mock(side_effect=NoReference("planted"))
        monkeypatch.setattr("vllm_toy.oracle.modules.live.sampled.SampledTokens.replay", refuse)
    with shadowed(checkpoint("qwen3"), tmp_path, ALL) as llm:
        send(llm)
        assert not status(llm)["references_lost"]
    code, out, _ = toy("report", tmp_path)
    assert (code, words in out) == (0, True)


def test_a_checkpoint_whose_mode_or_links_change_is_still_checked(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    with shadowed(folder, tmp_path / "trace", ALL) as llm:
        (folder / "config.json").chmod(0o400)
        os.link(folder / "model.safetensors", tmp_path / "backup")
        send(llm)
        assert outcome(tmp_path / "trace")[0] == 0
