"""The page of `verify`."""

import math
from dataclasses import replace

import pytest

from tests.report.looking import MARKUP, at_each_width, copied, coverage, is_on_screen
from tests.verify import test_report
from tests.verify.results import request, verification
from vllm_toy.oracle.finding import Verdict
from vllm_toy.verification.engines import Narrowed


@pytest.fixture
def verify(show, tmp_path):
    def run(found, **more):
        test_report.show(found, "--html", tmp_path / "page.html", **more)
        return show()

    return run


def test_the_top_is_the_model_and_the_error_along_the_tokens(verify):
    wrong = dict.fromkeys(["model.layers.61.mlp", "model.layers.62.self_attn"], Verdict.BUG)
    found = verification(Verdict.BUG, wrong, layers=80)
    broken = replace(request(MARKUP, (0, 1), length=1), ratios=(math.nan, math.inf, *[0.0] * 8))
    requests = (request("sound"), request("also sound"), *found.requests, broken)
    page = verify(replace(found, model=MARKUP, notes=(MARKUP,), requests=requests))
    marked = page.locator("[role=gridcell].first-wrong")
    assert marked.get_attribute("title") == "model.layers.61.mlp: bug"
    for width in at_each_width(page):
        assert is_on_screen(marked)
        assert width < 1400 or is_on_screen(page.locator("figure").first)
    assert page.locator("figure:visible strong").all_inner_texts()[:2] == [MARKUP, "first"]
    assert "2 tokens off, from token 22" in page.locator("figcaption").nth(1).inner_text()
    assert page.locator("figure path.over").nth(1).get_attribute("d").count("M") == 2
    assert page.locator("figure").count() == 5
    assert page.locator("img, b").count() == 0
    assert copied(page, "#part article:visible") == "vllm-toy check 'my cases/1.safetensors'"
    assert page.inner_text("#part").count("vllm-toy check") == 1
    assert "Replay it with the checkpoint" in page.inner_text("#part")


def test_without_parts_it_says_so_and_offers_the_smallest_command(verify):
    found = verification(Verdict.BUG, others=Verdict.UNCHECKED)
    page = verify(found, narrowed=Narrowed(trials=(), command="vllm-toy verify org/model"))
    assert coverage(page) == ["The model not checked", "Its logprobs 2 of 2 requests"]
    assert "the engine is compiled" in page.inner_text("#scope")
    assert copied(page, "#next") == "vllm-toy verify org/model"
    assert page.inner_text("#next").count("vllm-toy verify") == 1
