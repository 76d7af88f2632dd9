"""A replaced Pixtral tower, with the GPU runner feeding it."""

import pytest

from tests.cuda.engines import TRITON, Setup, thorough
from tests.cuda.expect import assert_sound, bugs
from tests.support.inputs import messages, noise_images
from vllm_toy.demo.inputs import VISION_LAYERS

# Unequal and not square, and small, since each patch is a token for the interpreter.
SIZES = ((64, 32), (32, 80))
_FLAGS = ("--limit-mm-per-prompt", '{"image": 2}', "--skip-mm-profiling")
STOCK = Setup("pixtral", TRITON, "bfloat16", flags=_FLAGS)
REPLACED = Setup("pixtral", TRITON, "bfloat16", flags=(*_FLAGS, "--plugin", "vllm_toy"))


@pytest.mark.parametrize("setup", [REPLACED, thorough(STOCK)], ids=["replaced", "stock"])
def test_every_image_is_checked_in_every_layer(bed, setup):
    engine = bed(setup)
    assert ("vllm_toy replaced Pixtral's" in engine.server.log) == (setup is REPLACED)
    with engine.watch() as run:
        engine.server.chat(messages(noise_images(0, SIZES)), max_tokens=2)
    assert_sound(engine, run)
    vision = [record for record in run.records if record.kind == "vision"]
    for stage in ("rope", "attention"):
        assert len({record.layer for record in vision if record.stage == stage}) == VISION_LAYERS


def test_a_lost_image_boundary_is_caught(bed):
    engine = bed(REPLACED)
    layer = "vision_encoder.transformer.layers.1.attention"
    with engine.planted("tests.support.faults:image_boundary", layer), engine.watch() as run:
        engine.server.chat(messages(noise_images(1, SIZES)), max_tokens=1)
    assert bugs(run) == {layer: {"mask_dropped"}}


def test_tensors_cross_only_through_the_two_functions_that_do_not_wait(bed):
    engine = bed(REPLACED)
    engine.call("watch_transfers")
    try:
        engine.server.chat(messages(noise_images(2, SIZES)), max_tokens=2)
    finally:
        engine.call("unplant")
    assert engine.call("take_transfers") == ["integration/copies.py", "ops/portable.py"]
