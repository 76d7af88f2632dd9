"""The vision taps at module level, on stock towers and ours. CI also runs this under vLLM 0.26."""

import contextlib

import pytest
import torch

from tests.support import gaudi
from tests.support.modules import pixels, stock_tower
from tests.support.shadows import shadow_context
from tests.support.traces import blamed
from vllm_toy import load_trace
from vllm_toy.integration.requests import Crop, Image
from vllm_toy.models.layers import Kernel
from vllm_toy.models.pixtral import replace_tower
from vllm_toy.ops import cpu, hpu
from vllm_toy.shadow.survey import Survey
from vllm_toy.shadow.vision.planner import plan_vision

GRIDS = [(6, 11), (14, 3), (9, 17)]


@pytest.fixture
def shadowed(tmp_path, vllm_config):
    """Runs images through a tapped tower, and gives the records."""

    def run(tower, budget="all", grids=GRIDS, steps=1):
        survey = Survey.of(
            torch.nn.ModuleDict({"tower": tower}), vllm_config, runner=None, text_config=None
        )
        context = shadow_context(tmp_path, survey.layers, budget)
        survey.install(context)
        images = [Image(str(n), [Crop(f"request {n}", None)]) for n in range(len(grids))]
        for _ in range(steps):
            context.budget.earn(60)  # Or a busy machine would run out of it.
            plan_vision(survey.vision, images, context.budget)
            tower(pixels(grids, dtype=tower.patch_conv.weight.dtype))
            context.checker.flush(60)
        assert not context.checker.status.errors
        assert not context.checker.status.skipped
        return list(load_trace(tmp_path))

    return run


@pytest.mark.parametrize("form", ["mistral", "hf"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["stock", "ours", "ours on hpu"])
def test_sound_towers_pass_both_stages(shadowed, form, dtype, kind):
    tower = stock_tower(form, dtype)
    if kind != "stock":
        replace_tower(tower)
    with gaudi.standin() if "hpu" in kind else contextlib.nullcontext():
        records = shadowed(tower)
    assert not blamed(records)
    for stage in ("rope", "attention"):
        assert sum(r.finding.rows for r in records if r.stage == stage) == 3 * 4 * (66 + 42 + 153)


@pytest.mark.parametrize("budget", ["all", 1.0])
def test_images_in_later_passes_are_checked_too(shadowed, monkeypatch, budget):
    monkeypatch.setattr(cpu, "MAX_PATCHES", 110)
    replace_tower(tower := stock_tower("mistral"))
    assert tower.passes(GRIDS) == [slice(0, 2), slice(2, 3)]
    monkeypatch.setattr(Kernel, "forward", lambda self, q, k, v, images: torch.zeros_like(q))
    requests = {record.request for record in shadowed(tower, budget, steps=8) if record.failed}
    assert "request 2" in requests
    assert requests & {"request 0", "request 1"}


def test_a_wrong_theta_in_a_stock_tower_is_caught(shadowed):
    tower = stock_tower("mistral")
    tower.args.rope_theta = 100.0
    tower(pixels(GRIDS))  # Caches its table.
    tower.args.rope_theta = 1e4
    assert {(record.stage, record.finding.verdict) for record in shadowed(tower)} == {
        ("rope", "bug"),
        ("attention", "rounding"),
    }


def test_a_dropped_padding_mask_is_blamed_on_the_right_request(shadowed, monkeypatch):
    attend = hpu.attend_padded
    monkeypatch.setattr(
        hpu, "attend_padded", lambda q, k, v, is_real: attend(q, k, v, is_real | (len(q) == 256))
    )
    replace_tower(tower := stock_tower("mistral"))
    with gaudi.standin():
        failures = [record for record in shadowed(tower) if record.failed]
    assert {(record.request, record.finding.causes[0]) for record in failures} == {
        ("request 2", "mask_dropped")
    }


def test_sampling_takes_a_few_rows_and_turns_through_the_heads(shadowed, monkeypatch):
    monkeypatch.setattr("vllm_toy.shadow.vision.tap._TENSOR_BYTES", 1)
    records = [
        record
        for record in shadowed(stock_tower("hf"), budget=1.0, steps=4)
        if record.stage == "attention"
    ]
    assert not blamed(records)
    assert len({(record.layer, record.first_head) for record in records}) == 3 * 4
    assert all(record.finding.rows < 50 for record in records)
