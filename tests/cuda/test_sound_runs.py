"""Sound runs agree with transformers, have every row checked, and raise no alarm."""

import pytest

from tests.cuda import engines
from tests.cuda.engines import BLOCK_SIZE, FLEX, STEP_TOKENS, TRITON, Setup, thorough
from tests.cuda.expect import assert_like_transformers, assert_sound, logprob_error, tolerance

# Models whose layers are all of one kind need half as many blocks.
_FEW_BLOCKS = 8


@pytest.fixture(
    params=[
        engines.TRITON_BFLOAT16,
        engines.TRITON_FLOAT32,
        engines.TRITON_FLOAT8,
        engines.FLEX_BFLOAT16,
        engines.FLEX_FLOAT32,
        thorough(Setup("mistral", TRITON, "bfloat16", blocks=_FEW_BLOCKS)),
        thorough(Setup("mistral", FLEX, "bfloat16", blocks=_FEW_BLOCKS)),
        thorough(Setup("granite", TRITON, "bfloat16")),
        thorough(Setup("bloom", TRITON, "bfloat16", blocks=_FEW_BLOCKS)),
    ],
    ids=str,
)
def engine(request, bed):
    return bed(request.param)


def test_the_gpu_runner_serves_with_the_chosen_back_end_and_cache(engine):
    worker = engine.call("describe")
    assert worker["is_cuda"]
    assert worker["runner"] == "vllm.v1.worker.gpu.model_runner.GPUModelRunner"
    layers = worker["layers"].values()
    assert {layer["backend"] for layer in layers} == {engine.setup.backend}
    is_float8 = engine.setup.cache_dtype == "fp8"
    assert {layer["cache_bytes_per_value"] == 1 for layer in layers} == {is_float8}


def test_chunked_prefill_beside_decode_with_async_scheduling(engine):
    with engine.watch() as run:
        choices = engine.generate([engine.prompt(5), engine.prompt(2 * STEP_TOKENS + 5)], 4)
    chunks = {piece.step for piece in run.pieces if piece.start > 0 and piece.length > 1}
    decodes = {piece.step for piece in run.pieces if piece.length == 1}
    assert chunks & decodes
    assert any(piece.overlapped for piece in run.pieces if piece.length == 1)
    assert_like_transformers(engine, choices)
    assert_sound(engine, run)
    assert {record.phase for record in run.attention} == {"prefill", "decode"}


def test_prefix_hit(engine):
    prefix = engine.prompt(3 * BLOCK_SIZE)
    engine.generate([prefix + engine.prompt(1)], 1)
    with engine.watch() as run:
        choices = engine.generate([prefix + engine.prompt(7)], 3)
    assert run.pieces[0].start == len(prefix)
    assert_like_transformers(engine, choices)
    assert_sound(engine, run)
    assert {record.history for record in run.attention} == {"cache"}


def test_preemption(engine):
    # All three fit until they grow into a third block.
    prompts = [engine.prompt(2 * BLOCK_SIZE - 3) for _ in range(3)]
    with engine.watch() as run:
        choices = engine.generate(prompts, 7)
    assert run.preempted
    assert_like_transformers(engine, choices)
    assert_sound(engine, run)


@pytest.mark.parametrize(
    ("setup", "without"),
    [
        (engines.TRITON_BFLOAT16, {"sliding_window": 1000}),
        (engines.TRITON_BFLOAT16, {"attn_logit_softcapping": None}),
        (engines.FLEX_BFLOAT16, {"sliding_window": 1000}),
    ],
    ids=str,
)
def test_window_and_softcap(bed, setup, without):
    engine = bed(setup)
    with engine.watch() as run:
        choices = engine.generate([engine.prompt(60)], 3)
    assert logprob_error(engine.model, choices, **without) > tolerance(setup)
    assert_like_transformers(engine, choices)
    assert_sound(engine, run)
