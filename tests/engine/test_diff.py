"""`vllm-toy diff` between real runs of a trained model."""

import shutil

import pytest

from tests.engine.compare import greedy
from tests.support.checkpoints import SMOLLM
from tests.support.in_process import in_process
from tests.support.inputs import PROMPTS
from tests.support.traces import toy, toy_json

pytestmark = pytest.mark.thorough

FAULTS = {"scale": "model.layers.11.self_attn.attn", "weights_off": "model.layers.17.mlp"}


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """A float32 run, and bfloat16 runs that are sound, faulty, or steered to other tokens."""
    root = tmp_path_factory.mktemp("traces")
    options = {"enable_prefix_caching": False, "max_model_len": 128}
    with in_process(SMOLLM, {"shadow": root / "float32", "shadow_parity": True}, **options) as llm:
        llm.generate(list(PROMPTS), greedy(3))
    with in_process(
        SMOLLM,
        {"shadow": root / "live", "shadow_parity": True},
        dtype="bfloat16",
        max_num_batched_tokens=16,
        **options,
    ) as llm:

        def record(name, prompts=PROMPTS, **params):
            llm.generate(list(prompts), greedy(3, **params))
            shutil.copytree(root / "live", root / name)
            next(root.glob("live/*/records.jsonl")).unlink()

        record("sound")
        record("steered", PROMPTS[:1], logit_bias={500: 100})
        record("unrelated", ["Nothing alike"])
        for fault, module in FAULTS.items():
            llm.collective_rpc("plant", args=(fault, module))
            record(fault)
            llm.collective_rpc("unplant")
    return root


def test_two_dtypes_and_chunk_sizes_agree_within_their_precision(traces):
    code, diff = toy_json("diff", traces / "float32", traces / "sound")
    assert (code, diff["first_layer"], len(diff["layers"])) == (0, None, 30)
    assert all(1e-4 < layer["differences"]["output"] < 0.2 for layer in diff["layers"])


def test_a_wrong_kernel_is_put_down_to_attention(traces):
    code, diff = toy_json("diff", traces / "float32", traces / "scale")
    assert (code, diff["first_layer"], diff["origin"]) == (1, FAULTS["scale"], "attention")


def test_a_wrong_mlp_shows_in_the_next_layers_inputs(traces):
    code, out, _ = toy("diff", traces / "float32", traces / "weights_off")
    assert code == 1
    assert "part at model.layers.18.self_attn.attn. Its inputs already differ" in out


def test_a_request_is_left_once_its_tokens_diverge(traces):
    code, diff = toy_json("diff", traces / "float32", traces / "steered")
    assert (code, list(diff["diverged"].values()), diff["layers"][0]["rows"]) == (0, [5], 5)


def test_nothing_in_common_is_not_a_pass(traces):
    assert toy("diff", traces / "float32", traces / "unrelated")[0] == 3


def test_transformers_and_vllm_agree_on_one_prompt(traces):
    toy(
        "inspect",
        SMOLLM,
        "--prompt",
        PROMPTS[1],
        "--dtype",
        "float32",
        "--save",
        traces / "transformers",
    )
    code, diff = toy_json("diff", traces / "transformers", traces / "float32")
    assert (code, len(diff["layers"])) == (0, 30)
    assert all(layer["differences"]["output"] < 1e-4 for layer in diff["layers"])
    assert (
        toy_json("diff", traces / "transformers", traces / "scale")[1]["first_layer"]
        == "layers.11.self_attn"
    )
