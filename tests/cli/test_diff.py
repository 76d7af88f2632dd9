"""`vllm-toy diff` on small traces with planted faults."""

import re

import pytest

from tests.support.traces import toy, toy_json
from tests.trace.launches import launch
from vllm_toy import load_trace
from vllm_toy.trace.schema import RECORDS


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    launch(folder, prompts=(0, 1))
    return folder


def test_a_pass_says_that_it_compared_attention_only(sound, tmp_path):
    code, out, _ = toy("diff", sound, sound, "--html", tmp_path / "page.html")
    assert code == 0
    assert "attention only" in out.splitlines()[-1]
    assert "the final norm" in (tmp_path / "page.html").read_text("utf-8")
    assert "the final norm" in toy_json("diff", sound, sound)[1]["left_out"][0]


@pytest.mark.parametrize("fault", ["coarse", "coarse as_read"])
def test_a_coarse_kernel_explains_a_difference_of_its_own_size(sound, tmp_path, fault):
    launch(tmp_path, dict.fromkeys(range(4), fault))
    assert {finding.verdict for finding in load_trace(tmp_path).findings} == {"precision_loss"}
    code, diff = toy_json("diff", sound, tmp_path)
    assert (code, diff["verdict"], diff["first_layer"]) == (0, "precision_loss", "layers.0")
    assert "B's own attention check says precision_loss" in diff["summary"]


@pytest.mark.parametrize(("fault", "origin"), [("inputs", "inputs"), ("settings", "attention")])
def test_lost_precision_hides_no_divergence(sound, tmp_path, fault, origin):
    launch(tmp_path, {2: f"coarse {fault}"})
    assert load_trace(tmp_path).findings[2].verdict == "precision_loss"
    code, diff = toy_json("diff", sound, tmp_path)
    assert (code, diff["first_layer"], diff["origin"]) == (1, "layers.2", origin)
    assert "precision_loss" not in diff["summary"]


def test_a_coarse_layer_widens_only_the_next_limit(sound, tmp_path):
    for layer, code in ((1, 0), (3, 1)):
        launch(tmp_path / str(layer), {0: "coarse", layer: "gain"})
        assert toy("diff", sound, tmp_path / str(layer))[0] == code


@pytest.mark.parametrize("options", [{"layers": 1}, {"only": [0]}, {"layers": 3}])
def test_missing_layers_are_named_and_no_pass(sound, tmp_path, options):
    launch(tmp_path / "short", **options)
    page = tmp_path / "page.html"
    code, out, _ = toy("diff", sound, tmp_path / "short", "--html", page)
    assert code == 3
    assert re.search(r"layers\.3 \((its rows are )?missing from B\)", out)
    assert "<li>layers.3: " in page.read_text("utf-8")
    code, diff = toy_json("diff", tmp_path / "short", sound)
    assert (code, diff["layers_left_out"][-1]["name"]) == (3, "layers.3")
    flags = ("--min-coverage", 0.25, "--allow-incomplete")
    assert toy("diff", sound, tmp_path / "short", *flags)[0] == 0


@pytest.mark.parametrize("faulty_one", [0, 1, 2])
def test_every_run_of_a_directory_is_compared(sound, tmp_path, faulty_one):
    faults = [{1: "inputs"} if index == faulty_one else None for index in range(3)]
    runs = [
        launch(tmp_path / ("deep/" * index), x)[0].writer.path for index, x in enumerate(faults)
    ]
    for sides in ((sound, tmp_path), (tmp_path, sound)):
        code, diff = toy_json("diff", *sides)
        assert (code, diff["first_layer"]) == (1, "layers.1")
        assert str(runs[faulty_one]) in diff["summary"]
    assert toy("diff", sound, runs[faulty_one - 1])[0] == 0


def test_a_prompt_that_is_sent_again_is_compared_again(sound, tmp_path):
    launch(tmp_path, {1: "inputs"}, prompts=(0, 0))
    assert toy("diff", sound, tmp_path)[0] == 1
    assert toy("diff", tmp_path, sound)[0] == 1


def test_a_run_with_other_prompts_is_named_and_its_bug_counts(sound, tmp_path):
    launch(tmp_path)
    (other,) = launch(tmp_path, {2: "scale"}, prompts=(7,))
    code, out, _ = toy("diff", sound, tmp_path)
    assert code == 1
    assert f"{other.writer.path} shares no row" in out
    assert "part at layers.2" in out


def test_only_rows_that_failed_are_cited(sound, tmp_path):
    launch(tmp_path, {2: "scale"}, rows=[0])  # A row with one key is right at any scale.
    worst = load_trace(tmp_path).findings[2].worst
    code, diff = toy_json("diff", sound, tmp_path)
    assert code == 1
    assert f"head {worst.head}, row {worst.row}" in diff["summary"]
    assert "differ by" not in diff["summary"]


def test_a_bug_counts_without_rows_to_compare_and_without_its_record(sound, tmp_path):
    (worker,) = launch(tmp_path, {3: "scale"}, rows=[])
    code, diff = toy_json("diff", sound, tmp_path)
    assert (code, "says bug (scale) at layers.3" in diff["summary"]) == (1, True)
    (worker.writer.path / RECORDS).unlink()
    code, diff = toy_json("diff", sound, tmp_path)
    assert (code, "its record is missing" in diff["summary"]) == (1, True)
