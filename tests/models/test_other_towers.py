"""Qwen2.5-VL, Qwen3-VL and SigLIP at module level. CI also runs this under vLLM 0.26."""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl
from transformers.models.qwen3_vl import modeling_qwen3_vl

from tests.support import gaudi
from tests.support.modules import OTHER_TOWERS, holder, replaced, tower_inputs
from tests.support.vision_checkpoints import randomise_vision
from vllm_toy.integration.towers import find_towers
from vllm_toy.models.replacements import why_left

# Windows cut short on either edge, a video, one token, and four images of one bucket.
SIZES = [(1, 10, 22), (2, 14, 4), (1, 2, 2), (1, 8, 12), (1, 18, 8)]
CLOSE = {"atol": 5e-4, "rtol": 0}
kinds = pytest.mark.parametrize("kind", OTHER_TOWERS)
qwens = pytest.mark.parametrize("kind", ["qwen2_5", "qwen3"])


@kinds
def test_it_matches_stock_vllm_with_the_very_same_parameters(kind, monkeypatch):
    model = holder(kind)
    inputs = tower_inputs(model, SIZES)
    with monkeypatch.context() as patch:
        patch.setattr("vllm_toy.ops.interface.BACKENDS", {})  # Any use of our ops would raise.
        expected = model.tower(*inputs)
    parameters = {name: id(x) for name, x in model.named_parameters()}
    replaced(replaced(model))
    assert {name: id(x) for name, x in model.named_parameters()} == parameters
    assert_close(model.tower(*inputs), expected, **CLOSE)
    monkeypatch.setattr("vllm_toy.ops.cpu.MAX_PATCHES", 1)
    monkeypatch.setattr("vllm_toy.ops.cpu.MLP_ROWS", 50)
    assert_close(model.tower(*inputs), expected, **CLOSE)


@qwens
def test_it_matches_transformers(kind):
    model = replaced(holder(kind))
    their_class = {
        "qwen2_5": modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel,
        "qwen3": modeling_qwen3_vl.Qwen3VLVisionModel,
    }[kind]
    theirs = randomise_vision(their_class(model.config.vision_config))
    model.tower.load_weights(theirs.state_dict().items())
    inputs = tower_inputs(model, SIZES)
    output = theirs(*inputs)
    expected = torch.cat([output.pooler_output, *output.get("deepstack_features", [])], dim=1)
    assert_close(model.tower(*inputs), expected, **CLOSE)


def test_idefics_keeps_the_positions_of_partly_filled_tiles():
    model = holder("idefics")
    (pixels,) = tower_inputs(model, SIZES)
    mask = torch.ones(len(pixels), 12, 12, dtype=torch.bool)
    mask[1, 7:] = False
    mask[5, :, 4:] = False
    expected = model.tower(pixels, mask)
    with gaudi.standin():
        assert_close(replaced(model).tower(pixels, mask), expected, **CLOSE)


@kinds
def test_the_hpu_back_end_gives_the_same_and_batches_small_images(kind):
    model = replaced(holder(kind))
    pixels, *sizes = tower_inputs(model, SIZES)
    inputs = (pixels, *(x.tolist() for x in sizes))
    expected = model.tower(*inputs)  # Also builds the RoPE table, in float64 on the host.
    # Idefics numbers its patches on the host, which this guard takes for the device.
    guard = contextlib.nullcontext() if kind == "idefics" else gaudi.guard()
    with gaudi.standin() as kernels, guard:
        result = model.tower(*inputs)
    assert_close(result, expected, **CLOSE)
    assert len(kernels.calls) == 3 * 3  # Six frames in three passes.


@pytest.mark.parametrize("window_size", [56, 112, 140])
def test_random_images_keep_their_windows_on_every_back_end(window_size):
    draw = random.Random(window_size)
    sizes = {"window_size": window_size, "hidden_size": 32, "depth": 2}
    stock = holder("qwen2_5", **sizes)
    ours = replaced(holder("qwen2_5", **sizes))
    for _ in range(8):
        images = [(draw.choice([1, 1, 4]), 2 * draw.randint(1, 11), 2 * draw.randint(1, 11))]
        inputs = tower_inputs(stock, images + SIZES[2:4])
        expected = stock.tower(*inputs)
        assert_close(ours.tower(*inputs), expected, **CLOSE)
        with gaudi.standin():
            assert_close(ours.tower(*inputs), expected, **CLOSE)


@pytest.mark.parametrize("kind", ["qwen2_5", "idefics"])
def test_hpu_blocks_compile_without_a_break(kind):
    model = replaced(holder(kind))
    inputs = tower_inputs(model, [(4, 6, 10)])
    expected = model.tower(*inputs)
    blocks = model.tower.blocks if kind == "qwen2_5" else model.tower.encoder.layers
    torch.compiler.reset()
    with gaudi.standin():
        for index, block in enumerate(blocks):
            blocks[index] = torch.compile(block, backend="eager", dynamic=False, fullgraph=True)
        assert_close(model.tower(*inputs), expected, **CLOSE)


def test_a_variant_that_may_compute_otherwise_is_not_taken_for_the_tower():
    model = holder("qwen3")
    model.tower.__class__ = type("Variant", (type(model.tower),), {})
    assert not list(find_towers(model))
    model = holder("idefics")
    model.tower.apply_encoder_attention_mask = True
    assert not list(find_towers(model))


def test_a_tower_that_ours_would_break_is_left_with_a_reason():
    def reason(model, lora=None, compilation=None):
        config = SimpleNamespace(lora_config=lora, compilation_config=compilation)
        return why_left(next(find_towers(model)), model, config)

    model = holder("qwen3")
    assert reason(model) is None
    assert "LoRA" in reason(model, lora=SimpleNamespace(enable_tower_connector_lora=True))
    assert "cudagraph" in reason(model, compilation=SimpleNamespace(cudagraph_mm_encoder=True))
    assert "9 patches" in reason(holder("qwen3", spatial_merge_size=3))
