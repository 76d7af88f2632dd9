"""`verify` on engines of every kind, and what it leaves of them."""

from unittest import mock

import pytest

import vllm_toy
from scripts.benchmarks.whole_model.planting import planted
from tests.engine.compare import greedy
from tests.support.checkpoints import write_decoder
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
from tests.verify.results import verification
from vllm_toy import Verdict
from vllm_toy.results.skipped import Reason, Skipped

pytestmark = pytest.mark.engine

MLP = "model.layers.1.mlp"


def hooks_of(model):
    return [
        (path, *module._forward_hooks, *module._forward_pre_hooks, vars(module).get("forward"))
        for path, module in model.named_modules()
    ]


def test_the_engine_is_left_as_it_was(checkpoint):
    def state():
        outputs = llm.generate([{"prompt_token_ids": x} for x in SHORT], greedy(6))
        return [x.outputs[0].token_ids for x in outputs], llm.apply_model(hooks_of)

    calls = []
    with engine(checkpoint("qwen3"), enable_prefix_caching=False) as llm:
        (mlp,) = llm.apply_model(lambda model: model.get_submodule(MLP))
        mlp.register_forward_hook(lambda *_: calls.append(None))
        before = state()
        calls.clear()
        vllm_toy.assert_model_close(llm, SHORT)
        assert calls
        assert state() == before


def test_where_a_fault_strikes_is_said(checkpoint, tmp_path):
    with engine(checkpoint("qwen3")) as llm:
        in_decode = with_fault(llm, "in_decode_only", MLP, save=tmp_path)
        in_few_rows = with_fault(llm, "one_row_in_fifty", MLP)
        with planted(llm, "too_large", MLP), pytest.raises(AssertionError, match=MLP):
            vllm_toy.assert_model_close(llm, SHORT)
    assert (in_decode.first.name, in_decode.first.phases) == (MLP, ("decode",))
    assert list(wrong_parts(in_few_rows)) == [MLP]
    code, replayed = toy_json("check", in_decode.first.case)
    assert (code, "gain" in str(replayed)) == (1, True)


@pytest.mark.thorough
def test_one_rank_of_two(checkpoint):
    with offline(checkpoint("qwen3"), tensor_parallel_size=2, **OPTIONS) as llm:
        assert_all_is_rounding(vllm_toy.verify(llm, quick=True))
        in_its_result = with_fault(llm, "too_large", MLP, rank=1)
        in_its_shard = with_fault(llm, "projection_not_loaded", MLP, rank=1)
    assert (in_its_result.first.name, in_its_result.first.ranks) == (MLP, (1,))
    assert (in_its_shard.first.name, in_its_shard.first.ranks) == (MLP, (1,))


def test_the_users_overrides_reach_the_reference(checkpoint):
    overrides = {"rms_norm_eps": 0.3, "num_hidden_layers": 2}
    with engine(checkpoint("qwen3"), hf_overrides=overrides, dtype="float32") as llm:
        assert_all_is_rounding(vllm_toy.verify(llm, SHORT))


def test_masked_tokens_are_not_missed(checkpoint):
    with engine(checkpoint("qwen3"), masked_token_ids=list(range(100, 200))) as llm:
        assert_all_is_rounding(vllm_toy.verify(llm, SHORT))


def test_an_engine_that_raises_is_judged_up_to_there_and_left_without_taps(checkpoint):
    def fail(module, args):
        if len(args[0]) == 128:
            raise RuntimeError("an illegal memory access")

    with engine(checkpoint("qwen3")) as llm:
        llm.apply_model(lambda model: model.get_submodule(MLP).register_forward_pre_hook(fail))
        hooks = llm.apply_model(hooks_of)
        found = vllm_toy.verify(llm, quick=True)
        assert llm.apply_model(hooks_of) == hooks
    assert (found.verdict, found.outputs.verdict) == ("unchecked", "rounding")
    assert "memory access, while it ran 'a full bucket, 128 tokens'" in str(found)


def test_an_engine_that_steps_and_schedules_nothing_has_stalled(checkpoint):
    with engine(checkpoint("qwen3")) as llm:
        with mock.patch.object(llm.llm_engine, "step", return_value=[]):
            found = vllm_toy.verify(llm, SHORT[0], timeout=0.2)
        assert not llm.llm_engine.has_unfinished_requests()
    assert (found.verdict, "stalled" in str(found)) == ("unchecked", True)


def test_a_loss_fails_the_assertion_beside_a_loss_of_precision():
    gap = Skipped(Reason.ENGINE_LOST, "the rest of the workload", "the engine died")
    found = verification(parts={MLP: Verdict.PRECISION_LOSS}, gaps=[gap])
    with (
        mock.patch("vllm_toy.verification.api.verify", return_value=found),
        pytest.raises(AssertionError, match="died"),
    ):
        vllm_toy.assert_model_close(None)


def test_a_checkpoint_that_is_replaced_is_unchecked(tmp_path):
    write_decoder(tmp_path, "qwen3")
    with engine(tmp_path) as llm:
        write_decoder(tmp_path, "qwen3", seed=1)
        found = vllm_toy.verify(llm, SHORT)
    assert (found.verdict, "the checkpoint changed" in str(found)) == ("unchecked", True)


def test_dummy_weights_are_unchecked(checkpoint):
    with engine(checkpoint("qwen3"), load_format="dummy") as llm:
        assert vllm_toy.verify(llm, quick=True).verdict == "unchecked"
        with pytest.raises(AssertionError, match="dummies"):
            vllm_toy.assert_model_close(llm)


def test_updated_weights_are_unchecked(checkpoint):
    def update(model):
        model.load_weights([("model.norm.weight", 2 * model.model.norm.weight)])

    with engine(checkpoint("qwen3")) as llm:
        llm.apply_model(update)
        found = vllm_toy.verify(llm, SHORT)
    assert (found.verdict, "were updated" in str(found)) == ("unchecked", True)
