"""On CUDA, shadow mode changes the user's settings only where a check needs it."""

import json

import pytest
import transformers

from tests.cuda.engines import on_the_bed
from tests.support.checkpoints import TEXT

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
ENCODER = {"compilation_config": {"compile_mm_encoder": True}}

# By name: the model, and its engine's arguments.
CASES = {
    "default": ("mistral", {}),
    "full": ("mistral", {"compilation_config": {"cudagraph_mode": "FULL"}}),
    "piecewise": ("mistral", {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}),
    "uncompiled": ("mistral", {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}),
    "breakable": ("qwen3.5", {}),
    "speculative": ("mistral", {"speculative_config": NGRAM}),
    "mla": ("deepseek", {}),
    "diffusion": ("diffusion", {}),
    "int8 cache": ("mistral", {"kv_cache_dtype": "int8_per_token_head"}),
    "no tower": ("mistral", ENCODER),
    "tower": ("mistral3", ENCODER),
}
WITH_FULL_GRAPHS = ("default", "full", "breakable", "uncompiled")


@pytest.fixture(scope="module")
def built(model_of, tmp_path_factory):
    """By case and by whether shadow mode is on, the outcome; and the log."""
    folder = tmp_path_factory.mktemp("configuration")
    qwen = transformers.Qwen3_5TextConfig(architectures=["Qwen3_5ForCausalLM"], **TEXT)
    qwen.save_pretrained(folder / "qwen3.5")
    deepseek = transformers.DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"])
    deepseek.save_pretrained(folder / "deepseek")
    trace = str(folder / "trace")

    def shadow(**settings):
        return {"additional_config": {"vllm_toy": {"shadow": trace, **settings}}}

    cases = {}
    for name, (family, arguments) in CASES.items():
        model = folder / family if (folder / family).exists() else model_of(family)
        arguments = arguments | {"model": str(model), "max_model_len": 96}
        arguments["skip_tokenizer_init"] = (folder / family).exists()
        cases[f"{name}, stock"] = arguments
        cases[name] = arguments | shadow()
        if name in WITH_FULL_GRAPHS:
            cases[f"{name}, way out"] = arguments | shadow(shadow_graphs=False)
    wide = {"hf_overrides": {"num_hidden_layers": 80, "head_dim": 256, "num_attention_heads": 64}}
    wide["max_num_seqs"] = 256
    cases["wide"] = cases["default"] | wide
    cases["wide, all"] = cases["default"] | wide | shadow(shadow_budget="all")
    path = folder / "cases.json"
    path.write_text(json.dumps(cases))
    done = on_the_bed("python", "-m", "tests.support.configure", path)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads(path.read_text()) | {"log": done.stdout + done.stderr}


@pytest.mark.parametrize("name", [*WITH_FULL_GRAPHS, "speculative"])
def test_full_graphs_stay(built, name):
    assert built[name]["graphs"].startswith("FULL")
    assert built[name] == built[f"{name}, stock"]


def test_they_go_with_a_reason_if_they_cannot_hold_what_is_to_be_checked(built):
    graphs = [built[name]["graphs"] for name in ("wide", "wide, all", "mla")]
    assert graphs == ["FULL_AND_PIECEWISE", "PIECEWISE", "PIECEWISE"]
    assert "to check every token inside graphs would take" in built["log"]
    assert "cannot hold its taps on multi-head latent attention" in built["log"]


@pytest.mark.parametrize("name", ["default", "full", "breakable"])
def test_on_request_full_graphs_become_piecewise_and_nothing_else_changes(built, name):
    stock = built[f"{name}, stock"]
    assert stock["graphs"].startswith("FULL")
    assert stock["is_breakable"] == (name == "breakable")
    assert built[f"{name}, way out"] == stock | {"graphs": "PIECEWISE"}
    assert (
        f"sets cudagraph_mode to PIECEWISE instead of {stock['graphs']}: --no-toy" in built["log"]
    )


def test_graphs_that_cannot_break_are_off_before_vllm_picks_their_sizes(built):
    assert built["uncompiled, stock"]["has_sizes"]
    changed = built["uncompiled, way out"]
    assert (changed["graphs"], changed["has_sizes"]) == ("NONE", False)


@pytest.mark.parametrize("name", ["piecewise", "diffusion", "int8 cache"])
def test_graphs_stay_if_no_check_needs_them_off(built, name):
    assert built[name]["graphs"] != "NONE"
    assert built[name] == built[f"{name}, stock"]


def test_encoder_compilation_is_off_only_with_a_tower(built):
    assert built["no tower"]["compiles_encoder"]
    assert not built["tower"]["compiles_encoder"]
    assert built["log"].count("turns off compile_mm_encoder") == 1
