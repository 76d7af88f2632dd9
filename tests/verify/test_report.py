"""What the command shows of a result."""

import json
import math
from dataclasses import replace
from unittest import mock
from xml.etree import ElementTree

import pytest

from tests.support.traces import toy
from tests.verify.results import verification
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.report.terminal import grid_lines
from vllm_toy.results.report import PartResult, Report, nothing_checked
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.engine_runs import from_line
from vllm_toy.trace.schema import to_line
from vllm_toy.verification.engines import Narrowed, Restart, Verified
from vllm_toy.verification.switches import Switch

MLP, LATER = "model.layers.1.mlp", "model.layers.2.self_attn"
WRONG = verification(Verdict.BUG, {LATER: Verdict.BUG, MLP: Verdict.BUG})
COARSE = verification(parts={MLP: Verdict.PRECISION_LOSS})
LOST = Skipped(Reason.ENGINE_LOST, "the rest of the workload", "the engine died")
MARKUP = "</style><img src=x onerror=alert(1)>[red]\x1b[2J"


def show(found, *flags, narrowed=None):
    with mock.patch("vllm_toy.cli.verify._in_engines", return_value=Verified(found, narrowed)):
        code, out, err = toy("verify", "org/model", *flags)
    assert err == ""
    return code, out


def test_the_verdict_comes_first_and_the_first_wrong_part_in_full():
    _, out = show(WRONG)
    assert out.startswith(f"bug: The first wrong part is {MLP} (gain).\n")
    assert f"{MLP} [mlp]: bug (gain) in decode, on rank 1\n" in out
    assert "1.05 times" in out
    assert "vllm-toy check 'my cases/1.safetensors'" in out
    assert ["mlp", ".X."] in [line.split() for line in out.splitlines()]


@pytest.mark.parametrize(
    ("found", "flags", "code", "words"),
    [
        (verification(), [], 0, "The outputs and all 11 parts match"),
        (verification(others=Verdict.UNCHECKED), [], 0, "The outputs match"),
        (verification(Verdict.BUG), [], 1, "outputs are wrong, though no part"),
        (WRONG, [], 1, MLP),
        (COARSE, [], 0, "precision is lost"),
        (COARSE, ["--fail-on", "precision_loss"], 1, "precision is lost"),
        (nothing_checked("org/model", "cpu", "float32", "dummy weights"), [], 3, "not a pass"),
        (verification(gaps=[LOST]), ["--allow-incomplete"], 3, "not a pass"),
        (verification(gaps=[Skipped(Reason.ADAPTERS, "LoRA", "no weights")]), [], 3, "not a pass"),
    ],
)
def test_every_output_tells_the_same(found, flags, code, words, tmp_path):
    xml, page = tmp_path / "new" / "out.xml", tmp_path / "other" / "out.html"
    text_code, text = show(found, *flags)
    json_code, out = show(found, *flags, "--json", "--junit", xml, "--html", page)
    report = json.loads(out)
    assert text_code == json_code == report["exit_code"] == code
    assert words in report["summary"]
    assert report["summary"] in text.splitlines()[0]
    assert report["summary"] in page.read_text()
    root = ElementTree.parse(xml).getroot()
    assert (int(root.get("failures")) > 0, int(root.get("errors")) > 0) == (code == 1, code == 3)
    names = [case.get("name") for case in root.iter("testcase")]
    assert names == ["outputs", *(part["name"] for part in report["parts"]), "verdict"]


def test_gaps_with_one_reason_share_a_line():
    gaps = [
        Skipped(Reason.PATH_NOT_TAKEN, "a", "too long"),
        Skipped(Reason.PATH_NOT_TAKEN, "b", "off"),
        Skipped(Reason.PATH_NOT_TAKEN, "c", "too long"),
    ]
    assert (
        "Not checked: a, c (too long).\nNot checked: b (off)." in show(verification(gaps=gaps))[1]
    )


def test_restarts_end_with_the_command_and_the_cure():
    trial = Restart(Switch.GRAPHS, "-cc.cudagraph_mode=NONE", Verdict.ROUNDING)
    narrowed = Narrowed((trial,), "vllm-toy verify org/model -tp 2")
    _, out = show(verification(Verdict.BUG), narrowed=narrowed)
    assert "still fails: vllm-toy verify org/model -tp 2\n" in out
    assert "turning off graphs (-cc.cudagraph_mode=NONE)" in out


def test_eighty_layers_fit_eighty_columns_and_the_ruler_finds_the_layer():
    found = verification(parts={"model.layers.70.mlp": Verdict.BUG}, layers=80)
    lines = [line.plain for line in grid_lines(found.parts)]
    [wrong] = [index for index, line in enumerate(lines) if "X" in line]
    assert lines[wrong - 3][lines[wrong].index("X") :] == "70"
    assert (len(lines), max(map(len, lines)) <= 80) == (10, True)


def test_layers_of_two_kinds_share_a_grid():
    names = [(0, "norm"), (0, "linear_attn"), (0, "mlp"), (1, "norm"), (1, "attn"), (1, "mlp")]
    parts = [PartResult(f"h.{i}.{x}", x, Finding(Verdict.ROUNDING), f"h.{i}") for i, x in names]
    assert [line.plain for line in grid_lines(parts)][1:] == [
        "    norm         ..",
        "    attn          .",
        "    linear_attn  .",
        "    mlp          ..",
    ]


def test_a_result_crosses_processes_unchanged():
    found = replace(WRONG, outputs=Finding(Verdict.BUG, budget_ratio=math.inf), notes=("\udcff",))
    found = found.with_skipped([LOST])
    assert from_line(to_line(found), Report) == found


def test_users_text_stays_text_in_the_terminal_and_the_xml(tmp_path):
    found = replace(WRONG, model=MARKUP, notes=(MARKUP,))
    _, out = show(found, "--junit", tmp_path / "out.xml")
    assert (out.count("[red]\\x1b[2J"), "\x1b" in out) == (2, False)
    assert "<img" in "".join(ElementTree.parse(tmp_path / "out.xml").getroot().itertext())
