"""The heatmap, and the detail of one head."""

import dataclasses
import random
import re

import pytest
import torch

from tests.report.looking import at_each_width, is_on_screen
from tests.support.shadows import recorder
from tests.trace import samples
from vllm_toy.oracle.finding import Finding, Location, Numbering, Verdict
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.exact import rotation_of
from vllm_toy.oracle.rope.op import ROPE, ROPE_TENSORS
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.trace.schema import Layer, Record

_CLICK_EVERY_HEAD = """() => [...document.querySelectorAll("#map td")].map((cell) => {
  cell.click();
  const text = (selector) => document.querySelector(selector).innerText;
  const bars = [...document.querySelectorAll("#detail rect")].map((bar) => +bar.dataset.ratio);
  return { badge: text("#detail .badge"), worst: text("#worst"), all: text("#detail"), bars };
})"""


def _with_output(case, change):
    output = case.tensors["output"].clone()
    change(output)
    return dataclasses.replace(case, tensors={**case.tensors, "output": output})


def _ratio_in(text):
    return float(re.search(r"([\d.,e+]+) times the budget", text)[1].replace(",", ""))


def test_each_head_shows_its_own_verdict_evidence_and_rows(visit, tmp_path):
    def spoil(output):
        output[5, 1] += 0.5
        output[17, 3] += 0.01

    sample = _with_output(samples.case(), spoil)
    recorder(tmp_path / "trace", samples.LAYERS[:1]).add(samples.record(sample), sample)
    page = visit("report", tmp_path / "trace")
    assert "Query 5 gives most" in page.inner_text("#detail")
    heads = page.evaluate(_CLICK_EVERY_HEAD)
    assert [head["badge"].partition(",")[0] for head in heads] == ["rounding", "bug"] * 2
    assert ["Cause and evidence" in head["all"] for head in heads] == [False, True] * 2
    for head, row, other_row in ((heads[1], 5, 17), (heads[3], 17, 5)):
        assert f"This head failed in row {row} of" in head["all"]
        assert f"row {other_row}" not in head["all"]
        assert [index for index, ratio in enumerate(head["bars"]) if ratio > 1] == [row]
    page.locator("#detail input").fill("0")
    assert "Query 0 gives most, 1, to key 0" in page.inner_text("#detail")


def test_the_worst_row_is_the_badge_whichever_checks_kept_tensors(visit, tmp_path):
    choices = random.Random(0)
    layers = [Layer(f"layers.{index}", "decoder", index, 4) for index in range(8)]
    writing = recorder(tmp_path / "trace", layers)
    ratios = {}
    for layer in layers:
        for _ in range(3):
            fault = choices.choice([None, None, None, "scale"])
            sample = samples.case(fault, length=choices.choice([1, 9, 40]))
            finding = sample.judge()
            record = Record(layer.name, "decoder", "attention", "prefill", finding)
            writing.add(record, choices.choice([sample, None]), keep=True)
            for head, ratio in enumerate(finding.head_ratios):
                ratios[layer.name, head] = max(ratio, ratios.get((layer.name, head), 0))
    heads = visit("report", tmp_path / "trace").evaluate(_CLICK_EVERY_HEAD)
    for head, ratio in zip(heads, ratios.values(), strict=True):
        shown = [_ratio_in(head["badge"]), _ratio_in(head["worst"]), max(head["bars"] or [ratio])]
        assert shown == pytest.approx([ratio] * 3, rel=0.006)


def test_a_large_model_can_be_used_at_any_width(visit, tmp_path):
    name = "language_model.model.layers.{}.self_attn.attn"
    layers = [Layer(name.format(index), "decoder", index, 64) for index in range(40)]
    ratios = (*[0.1] * 50, 9.0, *[0.1] * 13)
    finding = Finding(
        Verdict.BUG, ("scale",), worst=Location(0, 50, 3), rows=64, head_ratios=ratios
    )
    record = Record(name.format(1), "decoder", "attention", "decode", finding)
    recorder(tmp_path / "trace", layers).add(record, None)
    page = visit("report", tmp_path / "trace")
    cell = page.locator("#map td.bug")
    for width in at_each_width(page):
        page.evaluate("document.getElementById('map').scrollIntoView()")
        assert is_on_screen(cell)
        assert is_on_screen(page.locator("#map th[scope=row]").nth(1))
        assert cell.bounding_box()["width"] > 17
        for layer in (2, 39):
            other = page.locator("#map td").nth(64 * layer + 49)
            other.click()
            assert page.inner_text("#detail h2") == f"{name.format(layer)}, head 49"
            assert is_on_screen(page.locator("#detail .badge"))
            if width == 400:
                page.click("#back")
            assert is_on_screen(other)


def test_a_lone_bar_names_all_its_rows(visit, tmp_path):
    finding = Finding(Verdict.ROUNDING, worst=Location(0, 0, 7), rows=32, head_ratios=(0.5,) * 4)
    record = Record("layers.0", "decoder", "attention", "prefill", finding)
    recorder(tmp_path / "trace", samples.LAYERS[:1]).add(record, None)
    page = visit("report", tmp_path / "trace")
    assert "in row 7 of" in page.inner_text("#worst")
    assert "rows 4 to 7" in page.locator("#detail svg > text").all_text_contents()


def test_a_failure_of_no_head_in_particular_is_not_hidden(visit, tmp_path):
    writing = samples.write(tmp_path / "trace", faults=(None, None, None))
    finding = Finding(Verdict.BUG, ("unexplained",), evidence=("The kernel raised.",))
    writing.add(Record("layers.1", "decoder", "attention", "prefill", finding), None)
    page = visit("report", tmp_path / "trace")
    assert page.inner_text("#map th:has(.bug)") == "1"
    assert page.inner_text("#detail h2").startswith("layers.1, ")
    assert "The kernel raised." in page.inner_text("#detail")


def _visit_tower(visit, folder, case):
    record = Record("tower", "vision", case.op.name, "vision", case.judge())
    recorder(folder, [Layer("tower", "vision", 0, 4)]).add(record, case, keep=True)
    return visit("report", folder)


def _marked(page, picture, rows, columns):
    """The patch under the mark, and the colour that it has."""
    grid = page.locator(f"{picture} canvas")
    frame = grid.bounding_box()
    mark = page.locator(f"{picture} .mark").bounding_box()
    row = int(rows * (mark["y"] + mark["height"] / 2 - frame["y"]) / frame["height"])
    column = int(columns * (mark["x"] + mark["width"] / 2 - frame["x"]) / frame["width"])
    pixel = f"(canvas) => [...canvas.getContext('2d').getImageData({column}, {row}, 1, 1).data]"
    red, _, blue, _ = grid.evaluate(pixel)
    return row, column, "red" if red > blue else "blue"


@pytest.mark.parametrize(("is_reversed", "patch"), [(False, (7, 2)), (True, (32, 0))])
def test_a_vision_head_opens_on_its_worst_patch(visit, tmp_path, is_reversed, patch):
    sample = _with_output(samples.case(length=6 + 120), lambda output: output[6 + 23, 2].add_(1))
    sample.tensors["grids"] = torch.tensor([[2, 3], [40, 3]])
    if is_reversed:
        sample.tensors["patch_order"] = torch.cat([torch.arange(6), torch.arange(120).flip(0)])
    page = _visit_tower(visit, tmp_path / "trace", sample)
    for _ in at_each_width(page):
        page.click("#map td.bug")
        assert is_on_screen(page.locator("#patch-errors canvas"))
        assert _marked(page, "#patch-errors", 40, 3) == (*patch, "red")
    assert f"Worst: patch {patch} of image 1" in page.inner_text("#patch-errors")
    assert f"Row 29, patch {patch} of image 1" in page.inner_text("#patch-weights")
    page.locator("#detail input").fill("2")
    size = [page.get_attribute("#patch-weights canvas", side) for side in ("height", "width")]
    assert size == ["2", "3"]


def test_a_wrong_rotation_shows_on_the_patch_grid_too(visit, tmp_path):
    spec = RopeSpec(grids=((2, 3), (4, 5)))
    query, key = torch.randn(2, 26, 4, 16)
    rotation = rotation_of(spec, 26, 16)
    rotated = [rotation.apply(x[None].double())[0].float() for x in (query, key)]
    rotated[0][6 + 13, 1] = query[6 + 13, 1]
    tensors = dict(zip(ROPE_TENSORS, (query, key, *rotated), strict=True))
    page = _visit_tower(visit, tmp_path / "trace", Case(ROPE, tensors, spec, Numbering()))
    assert page.inner_text("#detail h2") == "tower, head 1"
    assert _marked(page, "#patch-errors", 4, 5) == (2, 3, "red")
    assert page.locator("#detail rect.over").count() == 1
