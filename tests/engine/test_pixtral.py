"""Our Pixtral against stock vLLM's, through the engine."""

import functools

import pytest

from tests.engine.compare import greedy
from tests.support.engines import offline
from tests.support.in_process import in_process
from tests.support.inputs import messages, noise_images
from tests.support.traces import blamed, new_records, toy, toy_json
from vllm_toy import load_trace

TOWERS = {
    "pixtral": "vision_encoder",
    "mistral3": "vision_tower",
    "llava": "vision_tower",
    "lighton": "vision_tower",
}
PROMPT = "A [IMG][IMG] and [IMG] show"
OPTIONS = {"limit_mm_per_prompt": {"image": 3}, "enable_prefix_caching": False}
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


def logprobs(llm, family):
    """Of every prompt token and the first generated ones."""
    llm.llm_engine.reset_encoder_cache()
    images, params = noise_images(), greedy(3, prompt_logprobs=0)
    if family == "pixtral":
        (output,) = llm.chat(messages(images), params)
    else:
        (output,) = llm.generate({"prompt": PROMPT, "multi_modal_data": {"image": images}}, params)
    tokens = [*output.prompt_token_ids[1:], *output.outputs[0].token_ids]
    steps = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    return [step[token].logprob for token, step in zip(tokens, steps, strict=True)]


@pytest.fixture(scope="module")
def stock(checkpoint, tmp_path_factory):
    """By family: stock vLLM's logprobs, and a parity trace of that run."""

    @functools.cache
    def run(family):
        trace = tmp_path_factory.mktemp("stock")
        with in_process(
            checkpoint(family),
            {"replace": False, "shadow": trace, "shadow_parity": True},
            **OPTIONS,
        ) as llm:
            result = logprobs(llm, family)
            assert llm.collective_rpc("vision_op_calls") == [{}]
        return result, trace

    return run


@pytest.fixture(
    scope="module",
    params=[
        ("pixtral", 1),
        thorough(("pixtral", 2)),
        ("mistral3", 1),
        thorough(("mistral3", 2)),
        thorough(("llava", 1)),
        thorough(("lighton", 1)),
    ],
    ids=lambda param: f"{param[0]}-tp{param[1]}",
)
def engine(request, stock, checkpoint, tmp_path_factory):
    family, ranks = request.param
    stock(family)  # First, so that only one engine runs at a time.
    trace = tmp_path_factory.mktemp("ours")
    start = in_process if ranks == 1 else offline
    with start(
        checkpoint(family),
        {"shadow": trace, "shadow_parity": True},
        tensor_parallel_size=ranks,
        **OPTIONS,
    ) as llm:
        yield llm, family, trace


def test_logprobs_match_stock_vllm(engine, stock):
    llm, family, trace = engine
    expected, stock_trace = stock(family)
    assert logprobs(llm, family) == pytest.approx(expected, abs=1e-4)
    assert all(
        calls["rotate"] >= 3 <= calls["attend"] for calls in llm.collective_rpc("vision_op_calls")
    )
    for path in (trace, stock_trace):
        code, report = toy_json("report", path)
        assert (code, report["verdict"], report["errors"]) == (0, "rounding", 0)
        vision = [layer for layer in report["layers"] if layer["kind"] == "vision"]
        assert [
            (layer["heads_checked"], layer["checks_by_op"]["rope"] > 0) for layer in vision
        ] == [(4, True)] * 3
    code, diff = toy_json("diff", stock_trace, trace)
    assert (code, [layer["kind"] for layer in diff["layers"]]) == (
        0,
        ["vision"] * 3 + ["decoder"] * 2,
    )


def test_so_do_those_of_the_hpu_back_end_under_the_stand_in(engine, stock):
    llm, family, trace = engine
    llm.collective_rpc("use_the_hpu_back_end")
    with new_records(trace) as records:
        result = logprobs(llm, family)
    llm.collective_rpc("unplant")
    assert set(llm.collective_rpc("hpu_call_count")) == {3 * 3}
    assert result == pytest.approx(stock(family)[0], abs=1e-4)
    assert records
    assert not blamed(records)


def test_warm_up_is_not_checked(engine):
    llm, family, trace = engine
    logprobs(llm, family)
    assert all(record.request for record in load_trace(trace))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("image_boundary", "mask_dropped"),
        ("vision_pairing", "rope_pairing"),
        ("vision_table_zeroed", "rope_missing"),
    ],
)
def test_a_broken_layer_fails_that_comparison_and_is_blamed(engine, stock, fault, cause):
    llm, family, trace = engine
    layer = f"{TOWERS[family]}.transformer.layers.1.attention"
    llm.collective_rpc("plant", args=(fault, layer))
    with new_records(trace) as records:
        broken = logprobs(llm, family)
    llm.collective_rpc("unplant")
    assert broken != pytest.approx(stock(family)[0], abs=1e-2)
    assert blamed(records) == {layer: {cause}}


def test_a_transposed_grid_is_blamed_in_every_vision_layer(engine):
    llm, family, trace = engine
    llm.collective_rpc("plant", args=("rows_and_columns_swapped", TOWERS[family]))
    with new_records(trace) as records:
        logprobs(llm, family)
    llm.collective_rpc("unplant")
    assert list(blamed(records).values()) == [{"rope_grid"}] * 3


def test_transformers_and_vllm_agree_layer_by_layer(stock, checkpoint, tmp_path):
    flags = ["--prompt", PROMPT, "--dtype", "float32", "--save", tmp_path / "trace"]
    for index, image in enumerate(noise_images()):
        image.save(tmp_path / f"{index}.png")
        flags += ["--image", tmp_path / f"{index}.png"]
    assert toy("inspect", checkpoint("mistral3"), *flags)[0] == 0
    code, diff = toy_json("diff", tmp_path / "trace", stock("mistral3")[1])
    assert (code, [layer["kind"] for layer in diff["layers"]]) == (
        0,
        ["vision"] * 3 + ["decoder"] * 2,
    )
