"""`verify` on compiled engines and long prompts, whose tokens are judged one by one."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vllm_toy
from tests.support.inputs import random_tokens
from tests.support.traces import toy_json
from tests.verify.engines import SHORT, assert_all_is_rounding, engine, with_fault, wrong_parts
from vllm_toy.results.skipped import Reason
from vllm_toy.trace.recording import Recording
from vllm_toy.verification import batches, sampled

COMPILED = {"enforce_eager": False, "compilation_config": {"mode": 3, "backend": "eager"}}
ATTENTION = "model.layers.1.self_attn"
MLP = "model.layers.0.mlp"
LONG = [random_tokens(700, seed=1)]


@pytest.fixture
def _short_is_long(monkeypatch):
    monkeypatch.setattr(sampled, "WHOLE_UP_TO", 200)
    monkeypatch.setattr(sampled, "_WHOLE_WITHOUT_A_PATH", 200)


def kernel_goes_wrong_past(llm, length):
    """Its output is a tenth too large in a prompt's chunks from there on."""
    (kernel,) = llm.apply_model(lambda model: model.get_submodule(f"{ATTENTION}.attn").impl)
    sound = kernel.forward
    done = 0

    def forward(layer, query, *args, **kwargs):
        nonlocal done
        result = sound(layer, query, *args, **kwargs)
        if len(query) > 1 and done >= length:
            kwargs.get("output", result).mul_(1.1)
        done += len(query)
        return result

    return mock.patch.object(kernel, "forward", forward)


@pytest.mark.engine
class TestCompiled:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, checkpoint):
        with engine(checkpoint("qwen3"), **COMPILED) as llm:
            yield llm

    def test_every_part_of_a_sound_engine_passes(self, llm):
        found = vllm_toy.verify(llm, quick=True)
        assert_all_is_rounding(found)
        assert {part.engines for part in found.parts} == {("configured",)}
        assert not found.skipped_for(Reason.PARTS_HIDDEN)

    @pytest.mark.parametrize("part", [MLP, ATTENTION])
    def test_a_part_that_is_a_little_too_large_is_named(self, llm, part):
        assert wrong_parts(with_fault(llm, "weights_too_large", part)) == {part: "gain"}

    def test_a_wrong_kernel_is_named_with_its_cause_and_a_case(self, llm, tmp_path):
        found = with_fault(llm, "softmax_scale", ATTENTION, save=tmp_path)
        assert wrong_parts(found) == {ATTENTION: "scale"}
        code, replayed = toy_json("check", found.first.case)
        assert (code, "scale" in replayed["causes"]) == (1, True)

    @pytest.mark.usefixtures("_short_is_long")
    def test_a_kernel_that_fails_only_far_into_a_prompt_is_named(self, llm):
        with kernel_goes_wrong_past(llm, 600):
            found = vllm_toy.verify(llm, [*LONG])
        assert (list(wrong_parts(found)), found.first.phases) == ([ATTENTION], ("prefill",))

    def test_an_error_of_ours_bars_a_pass(self, llm):
        with mock.patch.object(sampled.KernelJudge, "judge", side_effect=KeyError("planted")):
            found = vllm_toy.verify(llm, SHORT[2:])
        assert (found.verdict, found.outputs.verdict) == ("unchecked", "rounding")


@pytest.mark.engine
@pytest.mark.usefixtures("_short_is_long")
class TestEager:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, checkpoint):
        with engine(checkpoint("qwen3")) as llm:
            yield llm

    def test_a_long_prompt_passes_on_a_sample_and_says_so(self, llm):
        kept = []
        all_in = Recording.all_in

        def note(folder):
            recordings = all_in(folder)
            kept.append(sum(x.num_rows for x in recordings[0].index.pieces[MLP]["output"]))
            return recordings

        with mock.patch.object(Recording, "all_in", note):
            found = vllm_toy.verify(llm, LONG)
        assert_all_is_rounding(found)
        (gap,) = found.skipped_for(Reason.ROWS_SAMPLED)
        assert gap.what.startswith(f"{715 - kept[0]} of the 715 tokens")
        assert (kept[0] < 200, found.reach.longest_request) == (True, 715)

    def test_a_wrong_part_is_named_from_the_sample(self, llm):
        assert wrong_parts(with_fault(llm, "too_large", MLP, LONG)) == {MLP: "gain"}

    def test_a_kernel_that_fails_only_far_into_a_prompt_is_named(self, llm):
        with kernel_goes_wrong_past(llm, 600):
            found = vllm_toy.verify(llm, [*LONG])
        assert list(wrong_parts(found)) == [ATTENTION]
        assert (found.outputs.verdict, found.requests[0].verdict) == ("unchecked", "bug")

    def test_groups_of_requests_give_the_verdicts_of_one(self, llm, monkeypatch):
        def summary():
            found = with_fault(llm, "in_decode_only", MLP)
            rows = [part.finding.rows for part in found.parts if part.verdict == "rounding"]
            return [(part.name, part.verdict) for part in found.parts], rows, len(found.requests)

        together = summary()
        monkeypatch.setattr(batches, "TOKENS_IN_A_GROUP", 64)
        assert summary() == together


@pytest.mark.engine
@pytest.mark.usefixtures("_short_is_long")
def test_parts_with_state_that_a_sample_cannot_show_are_listed(checkpoint):
    with engine(checkpoint("deepseek_v3")) as llm:
        found = vllm_toy.verify(llm, LONG)
    unchecked = {part.kind for part in found.parts if part.verdict == "unchecked"}
    assert ("mla" in unchecked, "mlp" in unchecked, found.first) == (True, False, None)
    assert any("with state" in gap.what for gap in found.skipped_for(Reason.ROWS_SAMPLED))


@given(st.integers(9, 2**20))
def test_a_sample_is_small_and_reaches_every_stretch_of_a_prompt(length):
    from vllm_toy.integration.recording import _sampled_runs

    positions = [position for run in _sampled_runs(length) for position in run]
    assert positions == sorted(set(positions))
    assert (positions[0], positions[-1], len(positions) < 220) == (0, length - 1, True)
    assert max(map(int.__sub__, positions[1:], positions)) <= max(1, length / 16)
