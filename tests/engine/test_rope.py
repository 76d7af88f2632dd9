"""Decoder RoPE, live: every scaling is held against the configuration, on both model back ends."""

import contextlib

import pytest
import transformers as tf

from tests.engine.compare import greedy
from tests.support.checkpoints import TEXT, _byte_tokenizer, randomise, write_decoder
from tests.support.in_process import in_process
from tests.support.inputs import noise_images, random_tokens
from tests.support.traces import blamed, new_records, toy_json

ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0} | ORIGINAL
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
LONGROPE = ORIGINAL | {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 16,
    "long_factor": [1 + pair / 4 for pair in range(16)],
}
LAYERS = [f"model.layers.{index}.self_attn.attn" for index in range(2)]
LIMIT = {"max_position_embeddings": 256}


@contextlib.contextmanager
def shadowed(folder, family, config, **options):
    write_decoder(folder / "model", family, **config)
    toy = {"replace": False, "shadow": folder / "trace", "shadow_budget": "all"}
    sizes = {"dtype": "bfloat16", "max_model_len": 128, "max_num_batched_tokens": 48}
    with in_process(folder / "model", toy, **sizes | options) as llm:
        yield llm


def rope_checks(llm, folder, seed=0):
    prompts = [{"prompt_token_ids": random_tokens(length, seed + length)} for length in (9, 90)]
    with new_records(folder / "trace") as records:
        llm.generate(prompts, greedy(3))
    return [record for record in records if record.stage == "rope"]


def assert_sound(llm, folder):
    records = rope_checks(llm, folder)
    assert not blamed(records)
    checked = {(record.layer, record.phase) for record in records}
    assert checked == {(layer, phase) for layer in LAYERS for phase in ("prefill", "decode")}
    (status,) = llm.collective_rpc("vllm_toy_status")
    assert (status["errors"], status["skipped"]) == (0, {})


def assert_named(llm, folder, fault, module, layers, seed=1):
    llm.collective_rpc("plant", args=(fault, module))
    records = rope_checks(llm, folder, seed)
    llm.collective_rpc("unplant")
    assert blamed(records) == {layer: {"rope_scaling"} for layer in layers}
    assert all(record.failed for record in records if record.layer in layers)
    saved = next(record for record in records if record.case)
    code, finding = toy_json("check", f"{saved.run}/{saved.case}")
    assert (code, finding["causes"][0]) == (1, "rope_scaling")


def test_the_transformers_back_end_with_the_users_override(tmp_path):
    """The checkpoint has plain RoPE, and the user asks for YaRN."""
    options = {"hf_overrides": {"rope_parameters": YARN}, "model_impl": "transformers"}
    with shadowed(tmp_path, "llama", LIMIT, **options) as llm:
        assert_sound(llm, tmp_path)
        assert_named(llm, tmp_path, "frequencies_halved", "model.rotary_emb", LAYERS)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"rope_parameters": LINEAR}),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 64}),
        ("mistral", {}),
        ("phi3", {"rope_parameters": LONGROPE} | ORIGINAL | LIMIT),
        ("gpt_neox", {}),  # A quarter of each head is rotated.
    ],
    ids=["linear", "dynamic", "llama3", "longrope", "partial"],
)
def test_other_scalings_on_the_transformers_back_end(tmp_path, family, config):
    with shadowed(tmp_path, family, config, model_impl="transformers") as llm:
        records = rope_checks(llm, tmp_path)
        llm.collective_rpc("plant", args=("positions_halved", "model.rotary_emb"))
        faulty = rope_checks(llm, tmp_path, seed=1)
    assert {record.finding.verdict for record in faulty} == {"bug"}
    assert {record.finding.verdict for record in records} == {"rounding"}
    assert len({record.layer for record in records}) == len(LAYERS)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3", {"rope_parameters": LONGROPE} | LIMIT),
        ("qwen3", {"rope_parameters": DYNAMIC}),
        ("gemma3", {"rope_parameters": {"sliding_attention": LINEAR, "full_attention": YARN}}),
        ("cohere", {}),  # It pairs adjacent channels.
    ],
    ids=["longrope", "dynamic", "by_layer_type", "adjacent"],
)
def test_vllms_own_rotary_layers(tmp_path, family, config):
    with shadowed(tmp_path, family, config) as llm:
        assert_sound(llm, tmp_path)
        parent = LAYERS[1].removesuffix(".attn")
        assert_named(llm, tmp_path, "built_with_wrong_theta", parent, LAYERS[1:])


def write_qwen2_vl(folder):
    marks = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer = tf.Qwen2Tokenizer(
        vocab=_byte_tokenizer().get_vocab(),
        merges=[],
        extra_special_tokens={"image_token": marks[0], "video_token": marks[1]},
    )
    tokenizer.add_tokens(marks, special_tokens=True)
    ids = tokenizer.convert_tokens_to_ids(marks)
    names = ["image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"]
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    config = tf.Qwen2VLConfig(
        text_config=TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 64, "num_heads": 2, "hidden_size": 128},
        **dict(zip(names, ids, strict=True)),
    )
    randomise(tf.Qwen2VLForConditionalGeneration(config)).save_pretrained(folder)
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 252**2})
    tf.Qwen2VLProcessor(images, tokenizer, tf.Qwen2VLVideoProcessor()).save_pretrained(folder)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("back_end", "fault", "rotary"),
    [
        ("vllm", "sections_interleaved", "language_model.model.layers.0.self_attn.rotary_emb"),
        ("transformers", "sections_reversed", "model.language_model.rotary_emb"),
    ],
    ids=["vllm", "transformers"],
)
def test_mrope_with_images(tmp_path, back_end, fault, rotary):
    def checks(seed):
        image = "<|vision_start|><|image_pad|><|vision_end|>"
        data = {"image": noise_images(seed)[:2]}
        prompt = {"prompt": f"See {image} and {image}, then say.", "multi_modal_data": data}
        with new_records(tmp_path / "trace") as records:
            llm.generate(prompt, greedy(3))
        return [record for record in records if record.stage == "rope"]

    write_qwen2_vl(tmp_path / "model")
    toy = {"replace": False, "shadow": tmp_path / "trace", "shadow_budget": "all"}
    options = {"limit_mm_per_prompt": {"image": 2, "video": 0}, "model_impl": back_end}
    with in_process(tmp_path / "model", toy, max_model_len=256, **options) as llm:
        for _ in ("new", "cached"):
            assert [record.finding.verdict for record in checks(seed=0)] == ["rounding"] * 6
        llm.collective_rpc("plant", args=(fault, rotary))
        assert list(blamed(checks(seed=1)).values()) == [{"rope_grid"}] * 2
