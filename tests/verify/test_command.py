"""`vllm-toy verify`: its inputs, its engines' processes, and whole runs."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.traces import toy, toy_json
from vllm_toy.cli.arguments import parse
from vllm_toy.cli.request_files import read_prompts
from vllm_toy.verification.launching import cause_of

SMALL = ["--quick", "--max-model-len", 256, "--max-num-seqs", 4, "--gpu-memory-utilization", 0.1]
# Stands in for vLLM: it starts a worker that it never stops, and hangs.
HANGING = """
import os, pathlib, subprocess, time
worker = subprocess.Popen(["sleep", "120"])
pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()} {worker.pid}")
time.sleep(120)
"""


@pytest.fixture(autouse=True)
def _logs(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_vllms_flags_pass_through_in_order():
    theirs = [
        "-tp",
        "2",
        "--hf-overrides",
        '{"a": 1}',
        "-cc.mode=0",
        "--plugin",
        "vllm_toy",
        "--max",
    ]
    args = parse(["verify", "model", *theirs[:2], "--prompt", "Hi", "--narrow", *theirs[2:]])
    assert (args.model, args.engine_flags, args.prompt) == ("model", theirs, ["Hi"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["verify", "-tp", "2", "model"], "MODEL must come before -tp"),
        (["report", "trace", "-tp", "2"], "unrecognized arguments"),
        (["verify", "model", "--image", "file"], "as a picture"),
        (["verify", "model", "--prompts", "absent"], "cannot read absent"),
        (["verify", "model", "--save", "file"], "file is a file"),
        (["verify", "model", "--html", "file/page.html"], "cannot write file/page.html"),
        (["verify", "model", "--html", "."], "it is a folder"),
    ],
)
def test_bad_input_is_refused_before_any_engine_starts(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("text")
    code, _, err = toy(*arguments)
    assert (code, err.count("\n"), words in err) == (2, 1, True)


@pytest.mark.parametrize(
    ("name", "contents", "expected"),
    [
        ("a.txt", "\ufeffOne é \r\n\r\n[1, 2]", ["One é", "[1, 2]"]),
        ("a.JSONL", '\ufeff"a\\n"\r\n\n[1, 2]\n{"prompt": "b\u2028"}', ["a\n", (1, 2), "b\u2028"]),
        ("a.txt", '{"prompt": "a"}\r\n{"prompt_token_ids": [3]}', ["a", (3,)]),
        ("a.txt", '"a"\n[1, 2]', ["a", (1, 2)]),
        ("a", '[\n  "a",\n  "b"\n]', ["a", "b"]),
        ("a.txt", '"Quoted," she said.\n{x} is a set', ['"Quoted," she said.', "{x} is a set"]),
        ("a.json", '["a", {"prompt_token_ids": [3]}]', ["a", (3,)]),
        ("a.ndjson", '{"prompt": "a", "prompt_token_ids": null, "multi_modal_data": null}', ["a"]),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, contents, expected):
    (tmp_path / name).write_bytes(contents.encode())
    prompts = read_prompts(tmp_path / name)
    assert [x.get("prompt") or tuple(x["prompt_token_ids"]) for x in prompts] == expected


def test_json_lines_from_a_pipe_keep_their_max_tokens_and_name_other_columns(capsys):
    reader, writer = os.pipe()
    os.write(writer, b'{"prompt": "a", "max_tokens": 3, "temperature": 0, "id": 7}\n"b"\n')
    os.close(writer)
    prompts = read_prompts(Path(f"/dev/fd/{reader}"))
    os.close(reader)
    first = {"prompt": "a", "max_tokens": 3, "temperature": 0}
    assert prompts == [first, {"prompt": "b", "max_tokens": None}]
    assert ": id" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [["verify", "model", "--prompts", "absent"], ["report", "absent"], ["diff"], ["absent"]],
)
def test_an_error_is_one_json_object_too(arguments):
    code, report = toy_json(*arguments)
    assert (code, report["exit_code"], report["verdict"]) == (2, 2, None)
    assert report["error"]
    assert "torch" in report["versions"]


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("a.txt", b"\n \n", "holds no prompts"),
        ("a.txt", "Hello".encode("utf-16"), "not UTF-8"),
        ("a.txt", "Hello".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b'{"prompt": "a"}\n{"prompt": "b', "line 2 of"),
        ("a.jsonl", b'{"prompt": "a", "n": 2, "suffix": "x"}', "sets n, suffix"),
        ("a.jsonl", b'{"prompt": "a", "max_tokens": "9"}', "max_tokens of line 1"),
        ("a.csv", b"prompt,id\nHello,1", "save the prompts as .txt"),
        ("a.json", b'{"prompt": "a"}\n{"prompt": "b"}', "name it .jsonl"),
        ("a.jsonl", b'[\n  "a"\n]', "name it .json"),
        ("a.jsonl", b'"a"\n\n{"messages": []}', "line 3 of"),
        ("a.jsonl", b"plain text", "is not JSON"),
        ("a.json", b'"a"', "must hold one request or a list"),
    ],
)
def test_bad_prompt_files(tmp_path, name, contents, words):
    (tmp_path / name).write_bytes(contents)
    code, _, err = toy("verify", "model", "--prompts", tmp_path / name)
    assert (code, words in err) == (2, True)


@pytest.mark.parametrize(
    ("error", "returncode", "expected"),
    [
        ("RuntimeError: Engine core initialization failed.", 0, "ValueError: No room for a cache"),
        ("ValidationError: 1 for X\n Value error, Too\n long [type=x, input=y]", 0, "Too long"),
        (
            None,
            -signal.SIGKILL,
            "its process was ended by a signal (Killed), perhaps for lack of memory",
        ),
    ],
)
def test_the_cause_of_a_failed_start_is_the_first_hand_one(error, returncode, expected):
    log = "OSError: harmless\n(EngineCore pid=7) ERROR ValueError: No room for a cache\n"
    assert cause_of(error, log, returncode) == expected


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_and_no_prompt_outlives_the_command(tmp_path, stop):
    (tmp_path / "vllm.py").write_text(HANGING)
    pids = tmp_path / "pids"
    command = subprocess.Popen(
        [sys.executable, "-m", "vllm_toy.cli", "verify", "model", "--prompt=secret", "--json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(lambda: pids.exists() and pids.read_text())
    command.send_signal(stop)
    out, err = command.communicate()
    assert b"Traceback" not in err
    wait_for(lambda: all(is_gone(int(pid)) for pid in pids.read_text().split()))
    files = [path for path in tmp_path.glob("vllm-toy-*/**/*") if path.is_file()]
    assert [path.name for path in files if b"secret" in path.read_bytes()] == []
    if stop != signal.SIGKILL:
        assert command.returncode == json.loads(out)["exit_code"] == 128 + stop
        assert [path.name for path in files] == ["engine-1.log"]


@pytest.mark.engine
def test_a_wrong_part_is_named_saved_and_replayed(checkpoint, tmp_path):
    flags = [*SMALL, "--plugin", "vllm_toy", "--max-num-batched-tokens", 96]
    flags += ["--worker-extension-cls", "tests.verify.planted.LargeMlps"]
    flags += ["--prompt", "One of my own.", "--save", tmp_path / "cases"]
    code, report = toy_json("verify", checkpoint("qwen3"), *flags)
    wrong = [part for part in report["parts"] if part["verdict"] != "rounding"]
    assert (code, report["first"]) == (1, "model.layers.0.mlp")
    assert [part["name"] for part in wrong] == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert report["requests"][-1]["name"] == "prompt 1"
    gaps = {gap["what"] for gap in report["unchecked"]}
    assert {"preemption and cancelled requests", "a wide batch", "the sampler's settings"} <= gaps
    assert not {"a cached prefix", "chunked prefill", "batching"} & gaps
    reach = report["reach"]
    assert (reach["longest_request"], reach["widest_batch"]) == (134, 3)
    assert (reach["noise"], reach["experts_used"]) == (report["dtype"], None)
    assert reach["max_logprob_error"] > 0.01
    taken = {trait for request in report["requests"] for trait in request["traits"]}
    assert {"a cached prefix", "chunked prefill", "batching"} <= taken
    assert toy("check", wrong[0]["case"])[0] == 1


@pytest.mark.engine
@pytest.mark.usefixtures("_warm_engines")
def test_a_second_engine_looks_into_the_bug_of_a_compiled_one(checkpoint):
    flags = [*SMALL, "-cc.mode=3", "-cc.backend=eager"]
    flags += ["--worker-extension-cls", "tests.verify.planted.LargeMlps"]
    code, report = toy_json("verify", checkpoint("qwen3"), *flags)
    assert (code, report["first"]) == (1, "model.layers.0.mlp")
    first = next(part for part in report["parts"] if part["name"] == report["first"])
    assert first["engines"] == ["eager", "configured"]
    assert "second engine (--enforce-eager)" in " ".join(report["notes"])
    [case, _] = [part["case"] for part in report["parts"] if part["case"]]
    assert toy("check", case)[0] == 1


@pytest.mark.engine
@pytest.mark.usefixtures("_warm_engines")
def test_two_ranks(checkpoint):
    flags = [*SMALL, "-tp", 2]
    code, report = toy_json("verify", checkpoint("qwen3"), *flags)
    assert (code, {part["verdict"] for part in report["parts"]}) == (0, {"rounding"})
    flags += ["--worker-extension-cls", "tests.verify.planted.LargeMlpsOnRankOne"]
    code, report = toy_json("verify", checkpoint("qwen3"), *flags)
    first = next(part for part in report["parts"] if part["name"] == report["first"])
    assert (code, first["name"], first["ranks"]) == (1, "model.layers.0.mlp", [1])


@pytest.mark.engine
@pytest.mark.thorough
@pytest.mark.usefixtures("_warm_engines")
def test_a_fault_under_compilation_is_narrowed_down(checkpoint):
    flags = [*SMALL, "-cc.mode=3", "-cc.backend=eager", "--narrow"]
    flags += ["--worker-extension-cls", "tests.verify.planted.LargeLogitsIfCompiled"]
    code, report = toy_json("verify", checkpoint("llama"), *flags)
    assert (code, report["first"], report["outputs"]["verdict"]) == (1, "logits", "bug")
    assert [x["engines"] for x in report["parts"] if x["verdict"] == "bug"] == [["configured"]]
    assert report["narrowed"]["cures"] == ["compilation"]
    assert report["narrowed"]["command"].endswith("--no-enable-prefix-caching")


@pytest.mark.engine
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--max-model-lenn", 5], 2, "unrecognized arguments: --max-model-lenn"),
        (["--prompt", "long " * 3000], 2, "prompt 1 has"),
        (["--worker-extension-cls", "absent.Class"], 2, "No module named 'absent'"),
        (["--load-format", "dummy"], 3, "dummies"),
    ],
)
def test_no_verdict_comes_with_its_reason(checkpoint, flags, code, words):
    got, out, err = toy("verify", checkpoint("llama"), *SMALL, *flags)
    assert (got, "Traceback" in err) == (code, False)
    assert words in (out or err.splitlines()[-1])
