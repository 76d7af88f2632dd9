"""The vision taps at module level, on stock towers and ours. CI also runs this under vLLM 0.26."""

import contextlib
import math
from collections import Counter

import pytest
import torch

from tests.support import gaudi
from tests.support.modules import OTHER_TOWERS, holder, pixels, replaced, stock_tower, tower_inputs
from tests.support.shadows import shadow_context
from tests.support.traces import blamed, toy
from vllm_toy import load_trace
from vllm_toy.integration.requests import Crop, EncoderInput
from vllm_toy.models.generic import replace_encoder_attention
from vllm_toy.models.layers import PackedAttention
from vllm_toy.models.pixtral import replace_tower
from vllm_toy.ops import cpu, hpu
from vllm_toy.shadow.checker import Checker
from vllm_toy.shadow.discovery import Discovery
from vllm_toy.shadow.encoder import plan_encoders

GRIDS = [(6, 11), (14, 3), (9, 17)]
# Frames, rows and columns. On an HPU, the last four frames make one batch.
SIZES = [(1, 10, 22), (2, 14, 4), (1, 2, 6), (1, 10, 12)]


@pytest.fixture
def shadowed(tmp_path, vllm_config):
    """Runs images through a tapped tower, and gives the records."""

    def run(tower, budget="all", sizes=SIZES, steps=1, askers=()):
        """`tower` is Pixtral's, or a `holder` of another."""
        dtype = next(tower.parameters()).dtype
        if isinstance(tower, torch.nn.ModuleDict):
            model = tower
            inputs = tower_inputs(model, sizes, dtype)
        else:
            model = torch.nn.ModuleDict({"tower": tower})
            inputs = (pixels(GRIDS, dtype=dtype),)
        discovery = Discovery.of(model, vllm_config, runner=None, text_config=None)
        context = shadow_context(tmp_path, discovery.layers, budget)
        discovery.install(context)
        images = [
            EncoderInput(str(n), [Crop(f"request {n}", None)]) for n in range(len(inputs[-1]))
        ]
        if askers:  # One for each image.
            images = [EncoderInput(str(n), [Crop(name, None)]) for n, name in enumerate(askers)]
        for _ in range(steps):
            context.budget.earn(60)  # Or a busy machine would run out of it.
            plan_encoders(discovery.encoders, images, context.budget, False, set(askers))
            model.tower(*inputs)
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
    monkeypatch.setattr(
        PackedAttention, "forward", lambda self, q, k, v, images: torch.zeros_like(q)
    )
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
    monkeypatch.setattr("vllm_toy.shadow.encoder._TENSOR_BYTES", 1)
    records = [
        record
        for record in shadowed(stock_tower("hf"), budget=1.0, steps=4)
        if record.stage == "attention"
    ]
    assert not blamed(records)
    assert len({(record.layer, record.first_head) for record in records}) == 3 * 4
    assert all(record.finding.rows < 50 for record in records)


def causes(records):
    """By layer and stage, the likeliest causes of the failures."""
    found = {}
    for record in records:
        if record.failed:
            index = next(int(part) for part in record.layer.split(".") if part.isdigit())
            found.setdefault((index, record.stage), set()).add(record.finding.causes[0])
    return found


@pytest.mark.parametrize("kind", OTHER_TOWERS)
@pytest.mark.parametrize(
    ("whose", "dtype"),
    [("stock", torch.bfloat16), ("ours", torch.float32), ("ours on hpu", torch.bfloat16)],
)
def test_other_sound_towers_pass_in_every_row(shadowed, kind, whose, dtype):
    model = holder(kind, dtype) if whose == "stock" else replaced(holder(kind, dtype))
    with gaudi.standin() if "hpu" in whose else contextlib.nullcontext():
        records = shadowed(model)
    assert not blamed(records)
    assert all(record.request for record in records)
    rows = Counter()
    for record in records:
        rows[record.stage] += record.finding.rows
    patches = sum(map(math.prod, SIZES))
    expected = {"rope": patches, "attention": patches} if "qwen" in kind else {"attention": 5 * 144}
    assert rows == {stage: 3 * 4 * count for stage, count in expected.items()}


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_layer_that_ignores_its_windows_is_caught(shadowed, is_ours):
    model = replaced(holder("qwen2_5")) if is_ours else holder("qwen2_5")
    model.tower.fullatt_block_indexes = [1, 2]
    assert causes(shadowed(model)).keys() == {(2, "attention")}


@pytest.mark.parametrize("is_ours", [False, True])
def test_windows_of_another_size_are_caught_when_sampling(shadowed, is_ours):
    model = replaced(holder("qwen2_5")) if is_ours else holder("qwen2_5")
    model.tower.window_size = 56
    assert {(0, "attention"), (2, "attention")} <= causes(shadowed(model, budget=1.0)).keys()


def test_swapped_axes_in_stock_qwen_are_named(shadowed, monkeypatch):
    model = holder("qwen3")
    sound = model.tower.rot_pos_ids
    monkeypatch.setattr(model.tower, "rot_pos_ids", lambda *grid: sound(*grid).flip(1))
    assert causes(shadowed(model)) == {(index, "rope"): {"rope_grid"} for index in range(3)}


def test_tiles_that_see_each_other_in_stock_siglip_are_caught(shadowed):
    model = holder("siglip")
    attention = model.tower.encoder.layers[1].self_attn
    attention.attn.register_forward_pre_hook(
        lambda _, qkv: tuple(x.flatten(0, 1)[None] for x in qkv)
    )
    attention.attn.register_forward_hook(lambda _, qkv, output: output.view(5, 144, -1))
    assert causes(shadowed(model)) == {(1, "attention"): {"mask_dropped"}}


def test_a_fault_in_a_padded_batch_is_blamed_on_the_right_request(shadowed, monkeypatch):
    def attend(query, key, value, is_real, sound=hpu.attend_padded):
        if is_real.ndim == 2:
            is_real = is_real.index_fill(0, torch.tensor(2), True)
        return sound(query, key, value, is_real)

    monkeypatch.setattr(hpu, "attend_padded", attend)
    with gaudi.standin():
        records = shadowed(replaced(holder("qwen3")))
    assert {record.request for record in records if record.failed} == {"request 2"}


def test_an_unknown_tower_is_served_and_checked_through_vllms_encoder_attention(shadowed):
    model = holder("qwen3")
    inputs = tower_inputs(model, SIZES)
    expected = model.tower(*inputs)
    model.tower.__class__ = type("Variant", (type(model.tower),), {})
    assert replace_encoder_attention(model) == 3
    torch.testing.assert_close(model.tower(*inputs), expected, atol=5e-4, rtol=0)
    records = shadowed(model)
    assert [(x.stage, x.finding.verdict) for x in records] == [("attention", "rounding")] * 3


@pytest.mark.parametrize("loses_a_call", [False, True])
def test_a_request_that_asks_is_owed_every_row_of_every_call(
    shadowed, tmp_path, monkeypatch, loses_a_call
):
    monkeypatch.setattr(cpu, "MAX_PATCHES", 110)
    replace_tower(tower := stock_tower("mistral"))
    if loses_a_call:
        submit = Checker.submit
        monkeypatch.setattr(Checker, "submit", lambda x, job: job.crops[1:] and submit(x, job))
    records = shadowed(tower, 1.0, askers=["a", "b", "a"])
    rows = sum(record.finding.rows for record in records if record.stage == "attention")
    assert rows == 3 * 4 * (66 + 42 + (0 if loses_a_call else 153))
    codes = [toy("report", tmp_path, "--request", name)[0] for name in "ab"]
    assert codes == [3 if loses_a_call else 0, 0]


def test_a_failure_in_a_shared_call_clears_no_request(shadowed, tmp_path, monkeypatch):
    replace_tower(tower := stock_tower("mistral"))
    monkeypatch.setattr(
        PackedAttention, "forward", lambda self, q, k, v, images: torch.zeros_like(q)
    )
    records = shadowed(tower, 1.0, askers=["a", "b", "c"])
    worst = {record.request for record in records if record.failed}
    for name in "abc":
        assert toy("report", tmp_path, "--request", name)[0] == (1 if name in worst else 3)
