"""`results.report.conclude` alone gives a run's verdict and exit code."""

import ast
from pathlib import Path

import pytest

import vllm_toy
from tests.support.checkpoints import write_decoder
from tests.support.traces import toy, toy_json
from vllm_toy.cli import parity
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.results import report as rule
from vllm_toy.results.report import Counters, Demands, Outcome, PartResult, Report, conclude
from vllm_toy.results.skipped import Skipped
from vllm_toy.trace.schema import Status

SOURCE = Path(vllm_toy.__file__).parent
STORED = Path(__file__).parents[1] / "trace" / "version_1"
JUDGING_COMMANDS = ("report", "inspect", "diff", "parity", "check", "verify")
UNCHECKED, ROUNDING, PRECISION_LOSS, BUG = Verdict
ONE_ERROR_IN_101 = Status({"rounding": 100}, errors=1, skipped={"error": 1})


def of_layers(verdicts, status=None, checks=0, gaps=()):
    layers = tuple(PartResult("layer", "decoder", Finding(verdict)) for verdict in verdicts)
    counters = Counters.of(status or Status(), checks)
    return Report(layers=layers, unchecked=tuple(gaps), counters=counters)


@pytest.mark.parametrize(
    ("results", "fail_on", "expected"),
    [
        (of_layers([]), BUG, Outcome(UNCHECKED, 3)),
        (of_layers([UNCHECKED]), PRECISION_LOSS, Outcome(UNCHECKED, 3)),
        (of_layers([ROUNDING, UNCHECKED]), PRECISION_LOSS, Outcome(ROUNDING, 0)),
        (of_layers([ROUNDING, PRECISION_LOSS]), BUG, Outcome(PRECISION_LOSS, 0)),
        (of_layers([ROUNDING, PRECISION_LOSS]), PRECISION_LOSS, Outcome(PRECISION_LOSS, 1)),
        (of_layers([BUG, PRECISION_LOSS]), BUG, Outcome(BUG, 1)),
        (of_layers([ROUNDING], Status({"bug": 1})), BUG, Outcome(BUG, 1)),
        (of_layers([UNCHECKED], Status({"rounding": 1})), BUG, Outcome(UNCHECKED, 3)),
        (of_layers([ROUNDING, UNCHECKED, UNCHECKED]), BUG, Outcome(UNCHECKED, 3)),
        (of_layers([PRECISION_LOSS, UNCHECKED, UNCHECKED]), BUG, Outcome(PRECISION_LOSS, 3)),
        (of_layers([BUG, UNCHECKED, UNCHECKED], Status(errors=9)), BUG, Outcome(BUG, 1)),
        (of_layers([ROUNDING], Status(errors=1), checks=99), BUG, Outcome(UNCHECKED, 3)),
        (of_layers([ROUNDING], Status(errors=1), checks=100), BUG, Outcome(ROUNDING, 0)),
        (of_layers([ROUNDING], ONE_ERROR_IN_101), BUG, Outcome(ROUNDING, 0)),
        (of_layers([ROUNDING], gaps=[Skipped.missing("a line")]), BUG, Outcome(ROUNDING, 0)),
        (of_layers([ROUNDING], gaps=[Skipped.missing("a rank", True)]), BUG, Outcome(UNCHECKED, 3)),
    ],
)
def test_the_rule(results, fail_on, expected):
    assert conclude(results, fail_on) == expected


def test_no_demand_is_so_low_that_nothing_passes():
    assert conclude(of_layers([UNCHECKED]), BUG, Demands(0, 1, True)).exit_code == 3


@pytest.fixture
def _another_rule(monkeypatch):
    """Whatever was found, the rule gives what no command would come to by itself."""
    monkeypatch.setattr(rule, "Outcome", lambda *_: Outcome(UNCHECKED, 42))


@pytest.mark.usefixtures("_another_rule")
@pytest.mark.parametrize("command", ["report", "inspect", "diff", "parity"])
def test_every_output_of_a_command_follows_the_rule(command, tmp_path, monkeypatch):
    monkeypatch.setattr(parity, "CASES", parity.CASES[:1])
    if command == "inspect":
        write_decoder(tmp_path / "model", "mistral")
    page = tmp_path / "page.html"
    arguments = {
        "report": [STORED, "--html", page],
        "inspect": [tmp_path / "model", "--prompt", "one two", "--save", tmp_path / "trace"],
        "diff": [STORED, STORED, "--html", page],
        "parity": ["--device", "cpu"],
    }[command]

    code, printed = toy_json(command, *arguments)
    assert code == 42
    assert printed["verdict"] == "unchecked"
    code, out, _ = toy(command, *arguments)
    assert code == 42
    assert "\nunchecked: " in out
    if page in arguments:
        assert "<title>unchecked: " in page.read_text("utf-8")


@pytest.mark.usefixtures("_another_rule")
def test_check_and_an_absent_device_follow_the_rule(monkeypatch):
    assert toy("check", next(STORED.glob("*/*-case.safetensors")))[0] == 42
    monkeypatch.setattr(parity.parity_suite, "why_absent", lambda device: "it was unplugged")
    assert toy("parity", "--device", "cuda")[0] == 42


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text("utf-8"))))


def test_nothing_that_shows_results_has_the_means_to_decide():
    for path in [*SOURCE.glob("report/**/*.py"), *SOURCE.glob("cli/**/*.py")]:
        calls = [node for node in nodes(path) if isinstance(node, ast.Call)]
        called = {ast.unparse(call.func).rpartition(".")[2] for call in calls}
        assert not called & {"worst_of", "Outcome", "ExitCode"}, path
        attributes = {node.attr for node in nodes(path) if isinstance(node, ast.Attribute)}
        assert "fail_on" not in attributes or path.name == "output.py", path


@pytest.mark.parametrize("command", JUDGING_COMMANDS)
def test_a_command_returns_no_exit_code_of_its_own(command):
    functions = nodes(SOURCE / "cli" / f"{command}.py")
    run = next(node for node in functions if getattr(node, "name", None) == "run")
    returned = [node.value for node in ast.walk(run) if isinstance(node, ast.Return)]
    assert returned
    for value in returned:
        source = value.func if isinstance(value, ast.Call) else value
        assert ast.unparse(source).rpartition(".")[2] == "exit_code"
