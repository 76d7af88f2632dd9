"""The page of a trace's report, in a real browser."""

import shlex

from tests.report.looking import MARKUP, STORED, at_each_width, copied, coverage, is_on_screen
from tests.support.checkpoints import write_decoder
from tests.support.shadows import recorder
from tests.support.traces import toy
from tests.trace import passes, samples
from tests.trace.launches import launch
from vllm_toy import html_report
from vllm_toy.oracle.finding import Finding, Location, Verdict
from vllm_toy.trace.parts import ListedPart, PartList
from vllm_toy.trace.schema import Layer, Record


def test_a_failure_leads_with_its_cause_and_a_command_to_copy(visit, tmp_path):
    samples.write(tmp_path / "a trace")
    page = visit("report", tmp_path / "a trace")
    assert "A bug in layers.2 (scale)" in page.inner_text("h1")
    assert "the scale is 0.5, not 0.25" in page.inner_text("#next")
    assert page.inner_text("#detail h2").startswith("layers.2, head")
    assert page.locator("#map tr:last-child .bug").count() == page.locator("#map .bug").count() == 4
    for scope in ("#next", "#detail"):
        command = copied(page, scope)
        assert command == page.locator(f"{scope} pre").first.inner_text()
        assert toy(*shlex.split(command)[1:])[0] == 1


def test_a_pass_shows_what_it_left_out_beside_the_verdict(visit, tmp_path):
    launch(tmp_path / "trace", only=[0, 1, 3])
    page = visit("report", tmp_path / "trace")
    assert "Only attention was checked" in page.inner_text("h1")
    assert coverage(page) == [
        "Attention 3 of 4 layers",
        "Its heads 6 of 8 heads",
        "RoPE, if any not checked",
        "The whole model not checked",
    ]
    for _ in at_each_width(page):
        assert is_on_screen(page.locator("#coverage"))
    page.locator("#map .unchecked").first.click()
    assert "Not checked, because no row has been checked yet" in page.inner_text("#detail")


def test_the_whole_model_is_a_picture_with_the_first_wrong_part_marked(visit, tmp_path):
    failures = [
        passes.failure("layers.0.norm", Verdict.PRECISION_LOSS, "coarser_dtype"),
        passes.failure("layers.1.mlp"),
        passes.failure("layers.3.attn", request=MARKUP),
    ]
    passes.with_parts(tmp_path / "trace", failures)
    page = visit("report", tmp_path / "trace")
    assert "is layers.1.mlp (gain); in all, 2 of 14 parts are wrong." in page.inner_text("h1")
    assert coverage(page)[-1] == "The whole model 14 of 14 parts"
    assert page.get_attribute("[role=gridcell].first-wrong", "title") == "layers.1.mlp: bug"
    assert "Cause: the output is 1.05 times" in page.inner_text("#part")
    for _ in at_each_width(page):
        page.click("#failures button:text('layers.3.attn')")
        assert is_on_screen(page.locator("#part article:visible"))
    assert MARKUP in page.inner_text("#part")
    page.keyboard.press("ArrowLeft")
    assert page.inner_text("#part h3:visible") == "layers.2.attn rounding"
    assert "6 rows in 3 checks: 0.25 times its budget" in page.inner_text("#part")


def test_a_part_that_was_not_checked_says_why(visit, tmp_path):
    writing = launch(tmp_path / "trace")[0]
    odd = ListedPart(MARKUP, "logits", unchecked=f"of {MARKUP}")
    writing.writer.write_parts(PartList("by_path", (*passes.PARTS[:-1], odd)))
    passes.add_pass(writing, unjudged=["logits"])
    page = visit("report", tmp_path / "trace")
    assert coverage(page)[-1] == "The whole model 13 of 14 parts"
    page.click("[role=gridcell].unchecked")
    assert f"Not checked, because of {MARKUP}." in page.inner_text("#part")


def test_the_word_budget_opens_both_its_meanings(visit, tmp_path):
    samples.write(tmp_path / "trace")
    page = visit("report", tmp_path / "trace")
    for _ in at_each_width(page):
        assert not page.is_visible("#budget")
        page.locator("#detail .term").first.click()
        assert is_on_screen(page.locator("#budget"))
    assert page.locator("#budget dt").all_inner_texts() == ["rounding budget", "time budget"]


def test_it_works_by_keyboard_and_follows_the_colour_scheme(visit):
    page = visit("report", STORED)
    # Two buttons come first. The last step down leads from the tower into the decoder.
    for key in ("Tab", "Tab", "Tab", "Home", "ArrowRight", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert page.inner_text("#detail h2") == "language_model.model.layers.0.self_attn.attn, head 1"
    assert page.evaluate("document.activeElement.ariaLabel").startswith("head 1: rounding")
    backgrounds = set()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_names_and_tokens_are_never_markup(visit, tmp_path):
    model = tmp_path / "<b>model"
    write_decoder(model, "mistral")
    page = visit("inspect", model, "--prompt", MARKUP, "--save", tmp_path / "inspected")
    assert page.inner_text(".tokens") == MARKUP
    assert "<b>model" in page.inner_text(".runs")
    sample = samples.case("scale")
    record = samples.record(sample, request=MARKUP)
    record.layer = MARKUP
    layer = Layer(MARKUP, "decoder", 0, 4, notes=(MARKUP,))
    recorder(tmp_path / "<b>trace", [layer], model=MARKUP).add(record, sample)
    page = visit("report", tmp_path / "<b>trace")
    assert all(MARKUP in page.inner_text(part) for part in ("h1", "#map", "#detail"))
    assert page.locator("img, b").count() == 0


def test_an_empty_trace_says_that_nothing_was_checked(visit, tmp_path):
    recorder(tmp_path / "trace", samples.LAYERS)
    page = visit("report", tmp_path / "trace")
    assert "not a pass" in page.inner_text("h1")
    assert all(text.endswith("not checked") for text in coverage(page))
    assert page.locator("#map td").count() == page.locator("#map td.unchecked").count() == 12


def test_it_displays_in_a_notebook(browser):
    page = browser.new_page()
    page.set_content(html_report(STORED)._repr_html_())
    frame = page.frame_locator("iframe")
    assert frame.locator("#map td.bug").count() == 8
    frame.locator("button.copy").first.click()
    frame.locator("button.copy:text('Copied')").wait_for()
    page.close()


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


def test_a_page_gets_its_folder_as_junit_xml_does(tmp_path):
    page = tmp_path / "new" / "page.html"
    assert toy("report", STORED, "--html", page)[0] == 1
    assert page.exists()
