"""Gemma 3, Qwen2.5-VL and Qwen3-VL on the host: stock vLLM, our towers and transformers."""

from typing import NamedTuple

import pytest

import vllm_toy
from tests.engine.compare import greedy
from tests.support.in_process import in_process
from tests.support.probe import Probe
from tests.support.traces import toy_json
from tests.support.vision_checkpoints import VISION_MODELS
from tests.support.vision_runs import IMAGES, prompt, transformers_logprobs


class ReplacingProbe(Probe):
    def replace_towers(self):
        """What `--plugin vllm_toy` does after loading. One engine then serves for both sides."""
        from vllm_toy.plugin import worker

        worker._replace(self)


class Runs(NamedTuple):
    family: str
    stock: list[float]
    ours: list[float]
    transformers: list[float]
    op_calls: dict[str, int]
    stock_report: dict


@pytest.fixture(scope="module", params=VISION_MODELS)
def runs(request, checkpoint, tmp_path_factory):
    family = request.param
    tokens, expected = transformers_logprobs(checkpoint(family), family)

    def logprobs(llm):
        llm.llm_engine.reset_encoder_cache()
        inputs = {"prompt": prompt(family), "multi_modal_data": {"image": IMAGES}}
        (output,) = llm.generate(inputs, greedy(1, prompt_logprobs=0))
        assert output.prompt_token_ids == tokens
        steps = zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
        return [step[token].logprob for token, step in steps]

    trace = tmp_path_factory.mktemp("stock")
    with in_process(
        checkpoint(family),
        {"replace": False, "shadow": trace, "shadow_parity": True},
        limit_mm_per_prompt={"image": 3, "video": 0},
        enable_prefix_caching=False,
        worker_extension_cls=f"{__name__}.ReplacingProbe",
    ) as llm:
        stock = logprobs(llm)
        assert llm.collective_rpc("vision_op_calls") == [{}]
        llm.collective_rpc("vllm_toy_flush")
        _, report = toy_json("report", trace)
        llm.collective_rpc("replace_towers")
        ours = logprobs(llm)
        (calls,) = llm.collective_rpc("vision_op_calls")
    theirs = [float(expected[row, token]) for row, token in enumerate(tokens[1:])]
    return Runs(family, stock, ours, theirs, calls, report)


def test_logprobs_match_stock_vllm(runs):
    assert runs.op_calls["attend"] == 3
    assert runs.ours == pytest.approx(runs.stock, abs=5e-4)


def test_logprobs_match_transformers(runs):
    assert runs.ours == pytest.approx(runs.transformers, abs=1e-3)


def test_the_stock_tower_is_checked_in_full(runs):
    report = runs.stock_report
    assert (report["verdict"], report["errors"]) == ("rounding", 0)
    vision = [layer for layer in report["layers"] if layer["kind"] == "vision"]
    has_rope = runs.family != "gemma3_vision"
    assert [(x["heads_checked"], x["checks_by_op"].get("rope", 0) > 0) for x in vision] == [
        (4, has_rope)
    ] * 3


@pytest.mark.thorough
@pytest.mark.parametrize("family", VISION_MODELS)
def test_verify_passes_the_whole_model_with_our_tower(checkpoint, family):
    with in_process(checkpoint(family), {}, dtype="bfloat16", enforce_eager=True) as llm:
        found = vllm_toy.verify(llm, quick=True)
        assert llm.collective_rpc("vision_op_calls") != [{}]
    assert found.verdict == "rounding", str(found)
    in_tower = [part for part in found.parts if "vis" in part.name and part.kind == "attention"]
    assert [part.finding.verdict for part in in_tower] == ["rounding"] * 3, str(found)
