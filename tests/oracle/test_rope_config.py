"""RoPE as a configuration states it, against transformers' and vLLM's rotary layers."""

import importlib
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts.benchmarks.verdicts.rope import FAULTS, KINDS, Call, is_visible, judge, random_call
from tests.support.modules import vllm_context
from vllm_toy import check_rope
from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import parse_keywords
from vllm_toy.oracle.finding import Numbering
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.config import keywords_in, text_fields
from vllm_toy.oracle.rope.op import ROPE, ROPE_TENSORS
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.reference.quirks import QUIRKS
from vllm_toy.trace.case_files import load_case, to_bytes

YARN_PARAMETERS = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 512,
}
YARN = Call(YARN_PARAMETERS, 64, 8192, torch.arange(900, 940), torch.bfloat16)
PLAIN = replace(YARN, parameters={"rope_type": "default", "rope_theta": 5e5})
LONGROPE = YARN.changed(
    rope_type="longrope",
    short_factor=torch.linspace(1, 1.5, 32).tolist(),
    long_factor=torch.linspace(1, 20, 32).tolist(),
)
MROPE = replace(
    PLAIN.changed(mrope_section=[12, 10, 10], mrope_interleaved=True),
    positions=9 + torch.cartesian_prod(*map(torch.arange, (2, 4, 5))).T,
)


def inputs(num_rows=40, head_size=64):
    return [torch.randn(num_rows, heads, head_size).bfloat16() for heads in (4, 2)]


def check(call, config, **keywords):
    query, key = inputs(call.positions.shape[-1])
    rotated = call.rotate(query, key)
    return check_rope(query, key, *rotated, positions=call.positions, config=config, **keywords)


@given(st.sampled_from(KINDS), st.integers(0, 2**32))
def test_transformers_rotary_layers_are_sound(kind, seed):
    call = random_call(kind, random.Random(seed))
    assert judge(call, call).verdict == "rounding"


@pytest.mark.parametrize("kind", KINDS)
def test_vllms_rotary_layers_are_sound(kind):
    from vllm.model_executor.layers.rotary_embedding import get_rope

    call = random_call(kind, random.Random(1))
    call = replace(call, positions=call.positions % call.max_length)
    query, key = inputs(call.positions.shape[-1], call.head_size)
    with vllm_context() as engine:
        engine.model_config = SimpleNamespace(max_model_len=call.max_length)
        layer = get_rope(call.head_size, call.max_length, True, call.parameters, torch.bfloat16)
    forward = getattr(layer, "forward_native", layer.forward)
    rotated = forward(call.positions, query.flatten(1).clone(), key.flatten(1).clone())
    rotated = [x.unflatten(1, (-1, call.head_size)) for x in rotated]
    keywords = {"positions": call.positions, "config": call.config(), "seq_len": call.max_length}
    assert check_rope(query, key, *rotated, **keywords).verdict == "rounding"


@pytest.mark.parametrize(
    ("intended", "computed", "cause", "words"),
    [
        (YARN, replace(YARN, gain_power=2), "rope_scaling", r"applied twice.* not 1\.277"),
        (YARN, replace(YARN, gain_power=0), "rope_scaling", "attention factor is left out"),
        (YARN, PLAIN.changed(rope_theta=1e4), "rope_scaling", "yarn scaling is left out"),
        (YARN, YARN.changed(factor=4.0), "rope_scaling", "factor is about 4, not 16"),
        (YARN, YARN.changed(beta_fast=4), "rope_scaling", "pairs .* have other frequencies"),
        (PLAIN, PLAIN.changed(rope_theta=1e4), "rope_scaling", "about 10,000, not 500,000"),
        (PLAIN, PLAIN.changed(rope_type="linear", factor=3.0), "rope_scaling", "by about 3\\b"),
        (PLAIN, replace(PLAIN, positions=PLAIN.positions + 37), "unexplained", r"off by \+37"),
        (
            LONGROPE,
            LONGROPE.changed(long_factor=LONGROPE.parameters["short_factor"]),
            "rope_scaling",
            "short factors are used past",
        ),
        (MROPE, MROPE.changed(mrope_interleaved=False), "rope_grid", "end to end, not interleaved"),
        (MROPE, MROPE.changed(mrope_section=[26, 3, 3]), "rope_grid", "follow the height"),
    ],
)
def test_a_fault_is_named_with_its_fitted_value(intended, computed, cause, words):
    assert judge(intended, intended).verdict == "rounding"
    finding = judge(intended, computed)
    assert (finding.verdict, finding.causes) == ("bug", (cause,))
    assert re.search(words, finding.evidence[0])


def test_in_one_row_a_shift_and_a_stretch_are_both_listed():
    row = replace(PLAIN, positions=torch.tensor([1000]))
    shifted = replace(row, positions=row.positions - 64)
    assert judge(row, shifted).causes == ("unexplained", "rope_scaling")
    stretched = row.changed(rope_type="linear", factor=2.0)
    assert judge(row, stretched).causes == ("rope_scaling", "unexplained")


@settings(max_examples=25)
@given(st.sampled_from(list(FAULTS)), st.integers(0, 2**32))
def test_a_visible_fault_is_a_bug(name, seed):
    rng = random.Random(seed)
    intended = random_call(rng.choice(FAULTS[name].kinds), rng)
    computed = FAULTS[name].plant(intended, rng)
    assert judge(intended, computed).verdict == "bug" or not is_visible(intended, computed)


@pytest.mark.parametrize("num_rows", [1, 40])
def test_neither_noise_nor_truncation_is_put_down_to_the_table(num_rows):
    call = replace(YARN, positions=YARN.positions[:num_rows])
    query, key = inputs(num_rows)
    exact = call.rotate(query.float(), key.float())
    keywords = {"positions": call.positions, "config": call.config()}
    noisy = [(x + 0.3 * torch.randn_like(x)).bfloat16() for x in exact]
    assert check_rope(query, key, *noisy, **keywords).causes == ("unexplained",)
    # Three truncations in a row shrink a number by about as much.
    coarse = [(x * (1 - 0.018 * torch.rand_like(x))).bfloat16() for x in exact]
    assert check_rope(query, key, *coarse, **keywords).verdict == "precision_loss"


OLD_YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    "config",
    [
        {"rope_theta": 10000, "rope_scaling": OLD_YARN},
        {"rope_theta": 10000, "rope_scaling": OLD_YARN, "head_dim": None, "rope_parameters": None},
        SimpleNamespace(rope_theta=1e4, rope_scaling=OLD_YARN),
        {"rope_theta": 5.0, "text_config": {"rope_parameters": YARN_PARAMETERS}},
        tf.LlavaConfig(text_config=YARN.config()),
    ],
)
def test_each_way_to_write_a_config(config):
    assert check(YARN, config).verdict == "rounding"
    assert check(PLAIN, config).verdict == "bug"


BY_TYPE = {"sliding_attention": PLAIN.parameters, "full_attention": YARN_PARAMETERS}


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_parameters": BY_TYPE},
        {"rope_theta": 1e4, "rope_scaling": OLD_YARN, "rope_local_base_freq": 5e5},
    ],
)
def test_parameters_for_each_type_of_layer(fields):
    config = fields | {"layer_types": list(BY_TYPE)}
    assert check(PLAIN, config, layer=0).verdict == "rounding"
    assert check(YARN, config, layer="full_attention").verdict == "rounding"
    assert check(PLAIN, config, layer=1).verdict == "bug"
    with pytest.raises(InputError, match="give layer"):
        check(PLAIN, config)


def test_a_partial_width_with_or_without_the_other_channels():
    config = {"head_dim": 128, "rope_parameters": YARN_PARAMETERS, "partial_rotary_factor": 0.5}
    assert check(YARN, config).verdict == "rounding"
    query, key = inputs(head_size=128)
    keywords = {"positions": YARN.positions, "config": config}
    halves = YARN.rotate(query[..., :64], key[..., :64])
    rotated = [torch.cat([x, y[..., 64:]], -1) for x, y in zip(halves, (query, key), strict=True)]
    assert check_rope(query, key, *rotated, **keywords).verdict == "rounding"
    whole = replace(YARN, head_size=128).rotate(query, key)
    assert "128 channels are rotated, not 64" in str(check_rope(query, key, *whole, **keywords))


def test_keywords_override_the_config():
    assert check(PLAIN, PLAIN.config(), interleaved=True).causes == ("rope_pairing",)
    assert check(PLAIN, {"rope_theta": 7.0}, theta=5e5).verdict == "rounding"


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"rope_scaling": {"type": "ntk", "mixed_b": 1}}, "'ntk' is unknown"),
        ({"rope_scaling": OLD_YARN | {"attn_factor": 2}}, "attn_factor is not understood"),
        ({"rope_theta": 1e4, "rope_ratio": 50}, "rope_ratio is not understood"),
        ({"rope_scaling": {"type": "linear"}}, "lacks factor"),
        ({"rope_scaling": {"type": "linear", "factor": -1}}, "factor must be a positive"),
        ({"rope_scaling": "yarn"}, "must be a dict"),
        ({"rope_parameters": LONGROPE.parameters | {"long_factor": [1]}}, "long_factor has 1"),
        ({"rope_theta": 1e4, "head_dim": 32}, "heads have 32 channels"),
        ({"rope_theta": 1e4, "model_type": "nanochat"}, "nanochat has a formula of its own"),
        (tf.GPT2Config(), "nothing of RoPE"),
        ("config.json", "not a str"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(config, named):
    with pytest.raises(InputError, match=named):
        check(YARN, config)


def test_three_positions_need_sections():
    with pytest.raises(InputError, match="mrope_section"):
        check(MROPE, PLAIN.config())


@pytest.mark.parametrize(
    ("intended", "computed"),
    [
        (MROPE, MROPE.changed(mrope_interleaved=False)),
        # Only its last rows are past the original length.
        (replace(LONGROPE, positions=torch.arange(480, 520)), None),
    ],
)
def test_a_case_shrinks_saves_and_replays(intended, computed, tmp_path):
    query, key = inputs()
    rotated = (computed or replace(intended, gain_power=2)).rotate(query, key)
    keywords = keywords_in(text_fields(intended.config()), None, 64)
    spec = parse_keywords(RopeSpec, keywords | {"positions": intended.positions})
    tensors = dict(zip(ROPE_TENSORS, (query, key, *rotated), strict=True))
    case = Case(ROPE, tensors, spec, Numbering())
    finding = case.judge()
    small = case.shrunk(finding)
    (tmp_path / "case.safetensors").write_bytes(to_bytes(small))
    replayed = load_case(tmp_path / "case.safetensors")
    assert len(replayed.tensors["query_before_rope"]) == 1
    assert replayed.spec == small.spec
    assert replayed.judge().causes == finding.causes != ("unexplained",)


_ROUTINE_FAMILIES = ("llama", "cohere", "glm4", "gpt_oss", "gemma3", "phi3")
# These have no `apply_rotary_pos_emb(q, k, cos, sin)`.
_OTHER_CALLS = {"codegen", "gptj", "llama4", "deepseek_v2"}


_KNOWN_PAIRINGS = {
    name for name, quirks in QUIRKS.items() if quirks.rope_pairing in ("halves", "adjacent")
} - {"transformer", "gemma3_text"}  # Other names of a family that is in the set.


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in _ROUTINE_FAMILIES else pytest.mark.thorough)
        for name in sorted(_KNOWN_PAIRINGS - _OTHER_CALLS)
    ],
)
def test_a_familys_own_rotation_is_sound(family):
    if family not in tf.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    config = tf.AutoConfig.for_model(family).get_text_config()
    modeling = importlib.import_module(type(config).__module__.replace("configuration", "modeling"))
    names = [name for name in vars(modeling) if name.endswith("RotaryEmbedding")]
    (name,) = [name for name in names if "Vision" not in name]
    if family in ("glm4v", "glm_ocr"):  # Their default sections are for half of a head.
        config.rope_parameters["partial_rotary_factor"] = 0.5
    if family in ("glm4v", "glm_ocr", "glm4_moe"):
        config.head_dim = 128
    layer_type = [
        name
        for name in getattr(config, "layer_types", None) or ()
        if name in config.rope_parameters
    ][-1:]
    rotary = getattr(modeling, name)(config)
    positions = torch.arange(700, 708)
    given = positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions[None]
    cos, sin = rotary(torch.zeros(()).bfloat16(), given, *layer_type)
    width = config.head_dim if family == "gpt_oss" else cos.shape[-1]
    query, key = (x.transpose(0, 1)[None] for x in inputs(8, width))
    rotated = modeling.apply_rotary_pos_emb(query, key, cos, sin)
    tensors = [x.transpose(1, 2) for x in (query, key, *rotated)]
    finding = check_rope(
        *tensors, positions=positions, config=config, layer=next(iter(layer_type), 0)
    )
    assert (finding.verdict, finding.not_exercised) == ("rounding", ())
