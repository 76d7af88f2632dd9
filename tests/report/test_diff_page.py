"""The page of a diff."""

import pytest

from tests.report.looking import STORED, at_each_width, coverage, is_on_screen
from tests.trace import passes
from tests.trace.launches import launch

_LINES_IN_EACH = """(cells) => cells.map((cell) => {
  const range = document.createRange();
  range.selectNodeContents(cell);
  const fits = range.getBoundingClientRect().width <= cell.getBoundingClientRect().width;
  return fits ? range.getClientRects().length : Infinity;
})"""


def _landmarks(page):
    titles = page.locator("#landmarks dt").all_inner_texts()
    return dict(zip(titles, page.locator("#landmarks code").all_inner_texts(), strict=True))


def test_it_names_the_first_and_the_largest_difference_and_what_is_missing(visit, tmp_path):
    launch(tmp_path / "a", layers=5)
    launch(tmp_path / "b", {1: "gain", 4: "inputs"}, layers=5, only=[0, 1, 3, 4])
    page = visit("diff", tmp_path / "a", tmp_path / "b")
    assert _landmarks(page) == {
        "Where the traces first part": "layers.1",
        "The largest difference in attention": "layers.4",
    }
    assert coverage(page) == ["Attention 4 of 5 layers", "The whole model not compared"]
    assert "layers.2: its rows are missing from B" in page.inner_text("#not-compared")
    assert "not compared" in page.locator(".numbers tr").nth(3).inner_text()
    places = [page.get_attribute(f"line.{name}", "x1") for name in ("first", "largest")]
    assert places == ["30.0%", "90.0%"]
    assert page.get_attribute("rect.gap", "x") == "40.0%"
    assert page.locator("polyline.outputs").count() == 2
    for _ in at_each_width(page):
        assert is_on_screen(page.locator("#landmarks"))
        assert max(page.eval_on_selector_all("#landmarks .number", _LINES_IN_EACH)) == 1


def test_no_number_wraps(visit):
    page = visit("diff", STORED, STORED)
    assert page.locator("circle.inputs").count() == 5
    # Where the two are equal, the outputs' ring must not hide the inputs' dot.
    fill = page.eval_on_selector("circle.outputs", "(ring) => getComputedStyle(ring).fill")
    assert fill == "none"
    for _ in at_each_width(page):
        assert max(page.eval_on_selector_all(".numbers td", _LINES_IN_EACH)) == 1


@pytest.mark.parametrize("gain", [1.05, float("nan")])
def test_it_shows_the_whole_model(visit, tmp_path, gain):
    passes.add_rows(passes.with_parts(tmp_path / "a"), range(12))
    seen = [part.name for part in passes.PARTS if part.name != "layers.0.norm"]
    gains = {"layers.2.mlp": gain, "logits": 1.1}
    passes.add_rows(passes.with_parts(tmp_path / "b"), range(12), gains, seen)
    page = visit("diff", tmp_path / "a", tmp_path / "b")
    assert _landmarks(page) == {
        "Where the traces first part": "layers.2.mlp",
        "The largest difference in a part": "logits" if gain == 1.05 else "layers.2.mlp",
    }
    assert coverage(page)[1] == "The whole model 13 of 14 parts"
    assert page.get_attribute("[role=gridcell].first-wrong", "title") == "layers.2.mlp: bug"
    assert page.locator("#parts circle").count() == 13
    for _ in at_each_width(page):
        page.click("[role=gridcell].unchecked")
        assert "its output is missing from B" in page.inner_text("#part")
