"""Each family passes when sound, and a planted fault is blamed on its part alone."""

import pytest

import vllm_toy
from tests.support import checkpoints, mistral_format
from tests.support.engines import offline
from tests.support.traces import toy_json
from tests.verify.engines import (
    OPTIONS,
    SHORT,
    assert_all_is_rounding,
    engine,
    with_fault,
    wrong_parts,
)

pytestmark = pytest.mark.engine

FIRST = "model.layers.0"
SECOND = "model.layers.1"
IN_EVERY_MODEL = {"embedding", "norm", "glue", "logits", "sampler"}
# By family: the other kinds of part that it has, and its faults with their places and causes.
FAMILIES = {
    "qwen3": (
        {"attention", "mlp"},
        [
            ("too_large", "model.embed_tokens", "gain"),
            ("offset", f"{FIRST}.post_attention_layernorm", "offset"),
            ("softmax_scale", f"{FIRST}.self_attn", "scale"),
            ("key_and_value_swapped", f"{SECOND}.self_attn", "swapped_shards"),
            ("zeroed", f"{SECOND}.mlp", "zeros"),
            ("float8_inputs", f"{FIRST}.mlp", "coarser_dtype"),
            ("projection_not_loaded", f"{FIRST}.mlp", "weights_not_loaded"),
            ("stream_too_large", FIRST, "gain"),
            ("norm_not_loaded", "model.norm", "weights_not_loaded"),
        ],
    ),
    # Its norms are given a residual, and do not add it.
    "cohere": ({"attention", "mlp"}, [("softmax_scale", f"{SECOND}.self_attn", "scale")]),
    "gemma3": ({"attention", "mlp"}, [("too_small", f"{SECOND}.mlp", "gain")]),
    "qwen3_moe": ({"attention", "experts"}, [("not_renormalised", f"{FIRST}.mlp", "routing")]),
    "mixtral": (
        {"attention", "experts"},
        [("experts_swapped", f"{SECOND}.block_sparse_moe", "routing")],
    ),
    "deepseek_v3": (
        {"mla", "mlp", "experts"},
        [
            ("softmax_scale_in_decode", f"{FIRST}.self_attn", "scale"),
            ("routed_scale_twice", f"{SECOND}.mlp", "routing"),
        ],
    ),
    "qwen3_next": (
        {"attention", "linear_attention", "experts"},
        [("stale_state", f"{SECOND}.linear_attn", "stale_state")],
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decoder(checkpoint, family):
    kinds, faults = FAMILIES[family]
    with engine(checkpoint(family)) as llm:
        sound = vllm_toy.verify(llm, quick=True)
        blamed = [wrong_parts(with_fault(llm, fault, path)) for fault, path, _ in faults]
    assert_all_is_rounding(sound)
    assert {part.kind for part in sound.parts} == IN_EVERY_MODEL | kinds
    renamed = [(path.replace("block_sparse_moe", "mlp"), cause) for _, path, cause in faults]
    assert blamed == [{name: cause} for name, cause in renamed]


def test_a_logit_scale_that_changes_no_token(checkpoint):
    with engine(checkpoint("granite_scaled")) as llm:
        found = with_fault(llm, "undivided", "logits_processor")
    assert wrong_parts(found) == {"logits": "gain"}
    assert (found.outputs.verdict, found.outputs.causes) == ("bug", ("gain",))


def test_a_tower_and_its_projector(checkpoint, tmp_path):
    tower_mlp = "vision_tower.transformer.layers.1.feed_forward"
    with engine(checkpoint("llava")) as llm:
        sound = vllm_toy.verify(llm, quick=True)
        in_tower = with_fault(llm, "too_large", tower_mlp, prompts=None, save=tmp_path)
        in_projector = with_fault(llm, "zeroed", "multi_modal_projector", prompts=None)
        without_images = vllm_toy.verify(llm, SHORT)
    assert_all_is_rounding(sound)
    assert wrong_parts(in_tower) == {f"model.{tower_mlp}": "gain"}
    assert toy_json("check", in_tower.first.case)[0] == 1
    assert wrong_parts(in_projector) == {"model.multi_modal_projector": "zeros"}
    assert "the vision tower" in [gap.what for gap in without_images.unchecked]


@pytest.mark.parametrize(
    "toy", [pytest.param(None, marks=pytest.mark.thorough), {}], ids=["stock", "replaced"]
)
def test_pixtral_in_mistrals_format(checkpoint, toy):
    with engine(checkpoint("pixtral"), toy=toy) as llm:
        found = vllm_toy.verify(llm, quick=True)
    assert_all_is_rounding(found)
    assert any("vision" in part.name and part.kind == "attention" for part in found.parts)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("params", "tower"),
    [
        (mistral_format.TEXT_ONLY | mistral_format.WINDOWS, None),
        (mistral_format.MINISTRAL_3, mistral_format.MERGER),
    ],
    ids=["windows", "ministral_3"],
)
def test_other_settings_of_mistrals_format(checkpoint, tmp_path, params, tower):
    folder = mistral_format.write_variant(tmp_path, checkpoint("pixtral"), params, tower)
    with engine(folder, max_model_len=512) as llm:
        assert_all_is_rounding(vllm_toy.verify(llm, quick=True))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "mlp"),
    [
        (checkpoints.SMOLLM, "model.layers.17.mlp"),
        ("openai-community/gpt2", "transformer.h.7.mlp"),
        (checkpoints.SMOLVLM, "model.text_model.layers.17.mlp"),
    ],
)
def test_a_trained_model(model, mlp):
    with offline(model, **OPTIONS) as llm:
        assert_all_is_rounding(vllm_toy.verify(llm, quick=True))
        paths = llm.collective_rpc("module_paths")[0]
        ending = ".".join(mlp.split(".")[-3:])
        (path,) = [x for x in paths if x.endswith(ending)]
        found = with_fault(llm, "too_large", path, ["The capital of France is Paris, and " * 4])
    assert wrong_parts(found) == {mlp: "gain"}
