"""The XML agrees with the exit code, and nothing but a verdict exits with 1."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import write_decoder
from tests.support.traces import toy, toy_json
from tests.trace.launches import launch
from vllm_toy.cli import parity, report
from vllm_toy.errors import InputError
from vllm_toy.ops import cpu
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.report import junit
from vllm_toy.report.view import ResultView
from vllm_toy.results.report import PartResult, Report, conclude

STORED = Path(__file__).parents[1] / "trace" / "version_1"


def marks(path):
    """By case, the tag of its child. The suite's counters must agree with them."""
    suite = ElementTree.parse(path).find("testsuite")
    tags = [case[0].tag for case in suite]
    counts = [len(tags), *map(tags.count, ("failure", "error", "skipped"))]
    assert [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")] == counts
    return {case.get("name"): case[0].tag for case in suite}


@settings(max_examples=30)
@given(
    cases=st.lists(st.builds(ResultView, st.text(), st.sampled_from(Verdict), st.text())),
    text=st.text(st.characters(codec=None)),
    fail_on=st.sampled_from([Verdict.BUG, Verdict.PRECISION_LOSS]),
)
def test_any_text_parses_and_only_a_pass_is_green(tmp_path_factory, cases, text, fail_on):
    path = tmp_path_factory.getbasetemp() / "any.xml"
    outcome = conclude(
        Report(parts=tuple(PartResult(x.name, "", Finding(x.verdict)) for x in cases)), fail_on
    )
    scope = [text, "\x00\x1b]]>\ufffe\ud800"]
    view = SimpleNamespace(outcome=outcome, headline=text, scope=scope, results=lambda: cases)
    junit.write(path, text, view)
    marks(path)
    root = ElementTree.parse(path).getroot()
    assert (root.get("failures") != "0") == (outcome.exit_code == 1)
    assert (root.get("errors") != "0") == (outcome.exit_code == 3)


def test_layers_are_cases(tmp_path):
    launch(tmp_path / "trace", {0: "scale", 1: "coarse"}, only=[0, 1, 2])
    path = tmp_path / "new folder" / "report.xml"
    assert toy("report", tmp_path / "trace", "--junit", path)[0] == 1
    assert list(marks(path).values()) == [
        "failure",
        "system-out",
        "system-out",
        "skipped",
        "failure",
    ]
    assert "vllm-toy check" in ElementTree.parse(path).find(".//failure").text
    toy("report", tmp_path / "trace", "--junit", path, "--fail-on", "precision_loss")
    assert marks(path)["layers.1"] == "failure"


@pytest.mark.parametrize(
    ("command", "code", "mark"),
    [
        ("check", 1, "failure"),
        ("report", 1, "failure"),
        ("diff", 1, "failure"),
        ("parity", 0, "system-out"),
        ("inspect", 0, "system-out"),
    ],
)
def test_every_command_states_its_scope_in_every_output(command, code, mark, tmp_path, monkeypatch):
    monkeypatch.setattr(parity, "CASES", parity.CASES[:1])
    if command == "inspect":
        write_decoder(tmp_path / "model", "mistral")
    arguments = {
        "check": [next(STORED.glob("*/*-case.safetensors"))],
        "report": [STORED],
        "diff": [STORED, STORED],
        "parity": ["--device", "cpu"],
        "inspect": [tmp_path / "model", "--prompt", "one two", "--save", tmp_path / "trace"],
    }[command]
    path = tmp_path / "out.xml"
    returned, printed = toy_json(command, *arguments, "--junit", path)
    assert (returned, printed["exit_code"], marks(path)["verdict"]) == (code, code, mark)
    assert len(marks(path)) > 1
    out = toy(command, *arguments)[1]
    xml = "".join(ElementTree.parse(path).getroot().itertext())
    for line in (printed["covered"], printed["left_out"][0]):
        assert line in out
        assert line in xml


def test_an_absent_device_is_not_green(tmp_path, monkeypatch):
    monkeypatch.setattr(parity.parity_suite, "why_absent", lambda device: "it was unplugged")
    assert toy("parity", "--device", "cuda", "--junit", tmp_path / "out.xml")[0] == 3
    assert marks(tmp_path / "out.xml") == {"verdict": "error"}


def ask_torch_for_too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


def blame_the_file(*_):
    try:
        bytearray(2**60)
    except MemoryError:
        raise InputError("the file is damaged") from None


def fill_the_device(*_):
    raise torch.OutOfMemoryError("Tried to allocate 2 GiB")


@pytest.mark.parametrize(
    ("stop", "words"),
    [
        (ask_torch_for_too_much, "out of memory"),
        (blame_the_file, "out of memory"),
        (fill_the_device, "out of memory"),
        (lambda _: bytearray(2**60), "out of memory"),
        (lambda _: {}["key"], "unexpected KeyError"),
        (lambda _: sys.exit(1), "unexpected SystemExit"),
    ],
)
def test_whatever_stops_a_command_is_one_line_and_no_bug(stop, words, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "summarise", lambda trace, **_: stop(trace))
    code, _, err = toy("report", STORED, "--junit", tmp_path / "out.xml")
    assert (code, err.count("\n")) == (2, 1)
    assert words in err
    assert words in ElementTree.parse(tmp_path / "out.xml").find(".//error").get("message")


def test_a_library_that_calls_exit_has_found_no_bug(tmp_path):
    script = "import ctypes, sys; from vllm_toy.cli import main, report; "
    script += "report.load_trace = lambda _: ctypes.CDLL(None).exit(1); main.main(sys.argv[1:])"
    command = [sys.executable, "-c", script, "report", STORED, "--junit", tmp_path / "out.xml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "no verdict" in result.stderr) == (2, True)
    assert marks(tmp_path / "out.xml") == {"verdict": "error"}


def test_a_kernel_that_runs_out_of_memory_has_no_bug(monkeypatch):
    monkeypatch.setattr(cpu, "attend", ask_torch_for_too_much)
    code, _, err = toy("parity", "--device", "cpu")
    assert (code, "out of memory" in err) == (2, True)
