"""The plugin off, compiled, with a quantised cache, and across dtypes."""

import shutil

import pytest

from tests.engine.compare import assert_greedy_like_transformers, greedy
from tests.support.engines import offline
from tests.support.in_process import in_process
from tests.support.inputs import random_tokens
from tests.support.traces import blamed, new_records, toy_json

LAYER = "model.layers.1.self_attn.attn"
FLOAT8_FAULTS = {
    "lost_write": "kv_history",
    "scale_in_decode": "scale",
    "head_order_in_decode": "gqa_order",
    "block_table_in_decode": "kv_history",
}
PROMPTS = [{"prompt_token_ids": random_tokens(length, length)} for length in (9, 70)]


def results(outputs):
    return [
        (output.outputs[0].token_ids, output.outputs[0].cumulative_logprob) for output in outputs
    ]


def test_shadow_mode_changes_no_bit_and_is_absent_unless_asked_for(
    checkpoint, tmp_path, monkeypatch
):
    def run():
        with offline(checkpoint("mistral"), dtype="bfloat16") as llm:
            # One at a time: how requests are batched depends on timing, and affects rounding.
            outputs = [llm.generate(prompt, greedy(30))[0] for prompt in PROMPTS]
            return results(outputs), llm.collective_rpc("shadow_traces")[0]

    plain, traces = run()
    assert traces == []
    monkeypatch.setenv("VLLM_TOY_SHADOW", str(tmp_path))
    shadowed, traces = run()
    assert traces
    assert shadowed == plain
    code, report = toy_json("report", tmp_path)
    assert (code, report["verdict"]) == (0, "rounding")
    assert all(
        layer["checks_by_op"]["rope"] for layer in report["layers"]
    )  # Llama 3's frequencies.


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs g++")
@pytest.mark.thorough
def test_taps_fire_in_compiled_code_also_from_a_warm_cache(
    checkpoint, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    model, trace = checkpoint("mistral"), tmp_path / "trace"
    for start in ("cold", "warm"):
        with offline(
            model, {"shadow": trace, "shadow_budget": "all"}, compilation_config={"mode": 3}
        ) as llm:
            with new_records(trace) as records:
                assert_greedy_like_transformers(model, llm.generate(PROMPTS, greedy(3)))
            assert (len(records), blamed(records)) == (2 * 2 * 3, {})
            llm.collective_rpc("plant", args=("scale", LAYER))
            with new_records(trace) as records:
                llm.generate({"prompt_token_ids": random_tokens(30, 0)}, greedy(2))
            assert blamed(records) == {LAYER: {"scale"}}
        assert ("Directly load" in "".join(capfd.readouterr())) == (start == "warm")
    report = toy_json("report", trace)[1]
    assert len(report["runs"]) == 2  # The restart overwrote nothing.
    assert "out of reach" in report["layers"][0]["notes"][0]


def test_a_quantised_cache_is_precision_loss_and_hides_no_corruption(checkpoint, tmp_path):
    with in_process(
        checkpoint("mistral"),
        {"shadow": tmp_path, "shadow_budget": "all"},
        dtype="bfloat16",
        kv_cache_dtype="fp8",
    ) as llm:
        for _ in ("own history", "cached prefix"):
            llm.generate(PROMPTS, greedy(8))
        code, report = toy_json("report", tmp_path)
        assert (code, report["verdict"]) == (0, "precision_loss")
        assert [layer["causes"] for layer in report["layers"]] == [["kv_quantised"]] * 2
        assert toy_json("report", tmp_path, "--fail-on", "precision_loss")[0] == 1
        for seed, (fault, cause) in enumerate(FLOAT8_FAULTS.items()):
            llm.collective_rpc("plant", args=(fault, LAYER))
            with new_records(tmp_path) as records:
                llm.generate({"prompt_token_ids": random_tokens(50, seed)}, greedy(13))
            llm.collective_rpc("unplant")
            bugs = [record for record in records if record.finding.verdict == "bug"]
            assert blamed(bugs) == {LAYER: {cause}}, fault
            assert sum(record.phase == "decode" for record in bugs) == 12, fault


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"enable_lora": True}, "LoRA"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2"),
        ({"distributed_executor_backend": "ray"}, "Ray, unless RAY_ADDRESS"),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "speculative decoding",
        ),
    ],
)
def test_the_host_platform_refuses_by_name(checkpoint, options, named):
    from vllm import EngineArgs

    with pytest.raises(Exception, match=f"host platform does not support .*{named}"):
        EngineArgs(str(checkpoint("mistral")), **options).create_engine_config()
