"""The HTML report, in a real browser."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import write_decoder
from tests.support.shadows import recorder
from tests.support.traces import toy
from tests.trace import samples
from vllm_toy import html_report
from vllm_toy.oracle.finding import Finding, Location, Verdict
from vllm_toy.trace.schema import Layer, Record

STORED = Path(__file__).parents[1] / "trace" / "version_1"
MARKUP = "</script><img src=x onerror=alert(1)><b>"


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("Debian's chromium is not installed")
    with api.sync_playwright() as playwright:
        yield (
            running := playwright.chromium.launch(
                executable_path=chromium, args=["--disable-background-networking"]
            )
        )
        running.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Runs a command with --html and opens the page, which must not fail or load anything."""
    page, trouble, path = browser.new_page(), [], tmp_path / "page.html"
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))

    def run(*arguments):
        assert toy(*arguments, "--html", path)[2] == ""
        page.goto(path.as_uri())
        return page

    yield run
    page.close()
    assert trouble == []


def test_it_leads_with_the_verdict_and_opens_on_the_worst_head(visit, tmp_path):
    samples.write(tmp_path / "trace")
    page = visit("report", tmp_path / "trace")
    assert "A bug in layers.2 (scale)" in page.inner_text("h1")
    assert all(
        words in page.inner_text("header")
        for words in ("vllm-toy check", "3 of 3 layers and 12 of 12 heads")
    )
    assert [mark == "✕" for mark in page.locator("#map td").all_inner_texts()] == [False] * 8 + [
        True
    ] * 4
    assert "the scale is 0.5, not 0.25" in page.inner_text("#detail")
    page.locator("#map td").nth(5).click()
    assert page.inner_text("#detail h2") == "layers.1, head 1"
    assert (
        page.locator("#detail rect.within").count(),
        page.locator("#detail rect.over").count(),
    ) == (24, 0)
    page.locator("#detail input").fill("0")
    assert "Query 0 gives most, 1, to key 0" in page.inner_text("#detail")


def test_it_works_by_keyboard_and_follows_the_colour_scheme(visit, tmp_path):
    samples.write(tmp_path / "trace")
    page = visit("report", tmp_path / "trace")
    for key in ("Tab", "Home", "ArrowUp", "ArrowUp", "ArrowUp", "ArrowRight"):
        page.keyboard.press(key)
    assert page.inner_text("#detail h2") == "layers.0, head 1"
    assert page.evaluate("document.activeElement.ariaLabel").startswith("head 1: rounding")
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_names_and_tokens_are_never_markup(visit, tmp_path):
    write_decoder(model := tmp_path / "<b>model", "mistral")
    page = visit("inspect", model, "--prompt", MARKUP, "--save", tmp_path / "inspected")
    assert page.inner_text(".tokens") == MARKUP
    assert "<b>model" in page.inner_text(".runs")
    record = samples.record(sample := samples.case("scale"), request=MARKUP)
    record.layer = MARKUP
    recorder(
        tmp_path / "trace", [Layer(MARKUP, "decoder", 0, 4, notes=(MARKUP,))], model=MARKUP
    ).add(record, sample)
    page = visit("report", tmp_path / "trace")
    assert all(MARKUP in page.inner_text(part) for part in ("h1", "#map", "#detail"))
    assert page.locator("img, b").count() == 0


def test_an_image_is_shown_over_its_patch_grid(visit, tmp_path):
    sample = samples.case(length=6 + 20)
    grids = torch.tensor([[2, 3], [4, 5]])
    sample = dataclasses.replace(sample, tensors={**sample.tensors, "grids": grids})
    recorder(tmp_path / "trace", [Layer("tower", "vision", 0, 4)]).add(
        Record("tower", "vision", "attention", "vision", sample.judge()), sample, keep=True
    )
    page = visit("report", tmp_path / "trace")
    for row, size in (("25", ["4", "5"]), ("2", ["2", "3"])):
        page.locator("#detail input").fill(row)
        assert [page.get_attribute("canvas", side) for side in ("height", "width")] == size


def test_a_diff_is_plotted_by_layer(visit):
    page = visit("diff", STORED, STORED)
    assert (page.locator("svg circle").count(), page.locator("svg line.first").count()) == (5, 1)
    assert "vision_encoder.transformer.layers.1.attention" in page.inner_text("h1")


def test_an_empty_trace_says_that_nothing_was_checked(visit, tmp_path):
    recorder(tmp_path / "trace", samples.LAYERS)
    page = visit("report", tmp_path / "trace")
    assert "not a pass" in page.inner_text("h1")
    assert set(page.locator("#map td").all_inner_texts()) == {"\N{EN DASH}"}


def test_it_displays_in_a_notebook(browser):
    page = browser.new_page()
    page.set_content(html_report(STORED)._repr_html_())
    assert page.frame_locator("iframe").locator("#map td").nth(19).inner_text() == "✕"


def test_eighty_layers_of_sixty_four_failing_heads_fit_in_ten_megabytes(tmp_path):
    layers = [
        Layer(f"model.layers.{index}.self_attn.attn", "decoder", index, 64) for index in range(80)
    ]
    writer = recorder(tmp_path, layers).writer
    for layer in layers:
        for head in range(64):
            finding = Finding(
                Verdict.BUG,
                ("scale",),
                worst=Location(0, head, 2**head % 99991),
                evidence=("x" * 150,) * 2,
                rows=1,
                head_ratios=(7.0,),
            )
            writer.add_record(
                Record(layer.name, "decoder", "attention", "decode", finding, head), 1
            )
    assert len(html_report(tmp_path).html.encode()) < 10**7
