"""Decoder RoPE without an engine: where it is watched, and what it is held against."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama import modeling_llama

from tests.support.checkpoints import TEXT
from vllm_toy.errors import InputError
from vllm_toy.integration.requests import Placeholder, RequestState, Segment
from vllm_toy.integration.rotary import rotary_site
from vllm_toy.oracle.rope.check import closest_spec, examine
from vllm_toy.shadow.decoder.expected import RopeReference

MAX_MODEL_LEN = 256
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 64,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}


def llama(max_position_embeddings=MAX_MODEL_LEN, **rope):
    sizes = TEXT | {"max_position_embeddings": max_position_embeddings}
    parameters = {"rope_theta": 1e4} | rope
    return tf.LlamaConfig(**sizes, rope_parameters=parameters, attn_implementation="eager")


def reference_for(config, depth=0):
    return RopeReference(config, depth, TEXT["head_dim"], MAX_MODEL_LEN)


def step(reference, rotary, tokens):
    """The finding for a call of transformers' own attention, with `rotary` making its table."""
    parent = modeling_llama.LlamaAttention(rotary.config, 0)
    site = rotary_site(parent, TEXT["head_dim"])
    seen = []
    hidden = torch.randn(1, len(tokens), TEXT["hidden_size"])
    with site.watched(SimpleNamespace(before_rope=seen.extend, after_rope=seen.extend)):
        parent(hidden, rotary(hidden, torch.tensor([tokens])), None)
    tensors = [site.by_head(x.detach(), x.shape[1]) for x in seen]
    segment = Segment(RequestState("request", 8, [], []), tokens.start, len(tokens))
    reference.begin_step([segment])
    return examine(*tensors, closest_spec(tensors, reference.specs(segment, tokens)))


def test_watching_leaves_transformers_as_it_was():
    sound = modeling_llama.apply_rotary_pos_emb
    rotary = modeling_llama.LlamaRotaryEmbedding(llama())
    assert step(reference_for(llama()), rotary, range(5, 9)).verdict == "rounding"
    assert modeling_llama.apply_rotary_pos_emb is sound


def test_a_layer_that_agrees_with_itself_but_not_with_the_config_is_a_bug():
    rotary = modeling_llama.LlamaRotaryEmbedding(llama(rope_theta=5e5))
    finding = step(reference_for(llama()), rotary, range(90, 91))
    assert (finding.verdict, finding.causes) == ("bug", ("rope_scaling",))


@pytest.mark.parametrize(
    ("factors", "tokens", "verdict"),
    [
        ("short_factor", range(20, 30), "rounding"),  # As transformers.
        ("long_factor", range(20, 30), "rounding"),  # As vLLM.
        ("long_factor", range(70, 71), "rounding"),
        ("short_factor", range(70, 71), "bug"),
    ],
)
def test_longrope_may_follow_the_sequence_or_the_engines_limit(factors, tokens, verdict):
    fixed = LONGROPE | dict.fromkeys(("short_factor", "long_factor"), LONGROPE[factors])
    rotary = modeling_llama.LlamaRotaryEmbedding(llama(**fixed))
    assert step(reference_for(llama(**LONGROPE)), rotary, tokens).verdict == verdict


def test_dynamic_ntk_is_followed_as_it_grows_and_is_reset():
    config = llama(64, rope_type="dynamic", factor=4.0)
    rotary = modeling_llama.LlamaRotaryEmbedding(config)
    reference = reference_for(config)
    for start in (10, 100, 150, 90, 60, 20, 70):
        assert step(reference, rotary, range(start, start + 4)).verdict == "rounding", start
    plain = modeling_llama.LlamaRotaryEmbedding(llama())
    assert step(reference, plain, range(100, 104)).causes == ("rope_scaling",)


@pytest.mark.parametrize(
    ("family", "verdict"), [("llama", "rounding"), ("cohere", "bug"), ("unheard_of", "rounding")]
)
def test_the_pairing_comes_from_the_family(family, verdict):
    reference = reference_for(SimpleNamespace(model_type=family, rope_theta=1e4))
    rotary = modeling_llama.LlamaRotaryEmbedding(llama())
    assert step(reference, rotary, range(5, 9)).verdict == verdict
    assert reference.knows_pairing == (family != "unheard_of")


def test_a_layer_that_the_config_leaves_without_rope_has_no_reference():
    config = tf.SmolLM3Config(**TEXT, no_rope_layers=[1, 0])
    reference_for(config, depth=0)
    with pytest.raises(InputError, match="this layer no RoPE"):
        reference_for(config, depth=1)


@pytest.fixture(scope="module")
def qwen():
    rope = {"rope_theta": 1e4, "rope_type": "default", "mrope_section": [4, 6, 6]}
    config = tf.Qwen2VLConfig(text_config=TEXT | {"rope_parameters": rope})
    with torch.device("meta"), mock.patch.object(tf.Qwen2VLModel, "post_init"):
        return tf.Qwen2VLModel(config)


SIDE = st.integers(1, 5)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 4), SIDE, SIDE), min_size=1, max_size=3), st.data())
def test_mrope_positions_of_images_equal_transformers(qwen, images, data):
    kinds = []
    request = RequestState("request", 0, [], [])
    for text, rows, columns in images:
        request.placeholders.append(Placeholder(len(kinds) + text, (rows, columns)))
        kinds += [0] * text + [1] * rows * columns
    kinds = torch.tensor([[*kinds, 0, 0]])
    patches = torch.tensor([(1, 2 * rows, 2 * columns) for _, rows, columns in images])
    expected, _ = qwen.get_rope_index(kinds.clone(), kinds, patches)
    start = data.draw(st.integers(0, kinds.numel() - 1))
    tokens = range(start, data.draw(st.integers(start + 1, kinds.numel())))
    (spec,) = reference_for(qwen.config.text_config).specs(Segment(request, 0, 1), tokens)
    assert spec.coordinates.T.tolist() == expected[:, 0, tokens].tolist()


def test_positions_are_unknown_from_a_video_on(qwen):
    request = RequestState("request", 0, [], [], placeholders=[Placeholder(6, None)])
    reference = reference_for(qwen.config.text_config)
    assert reference.specs(Segment(request, 0, 1), range(6))
    assert reference.specs(Segment(request, 0, 1), range(7)) is None
