"""What a recording keeps of the sampler, from real engines."""

import math

import pytest

from tests.support.draws import MIXED, PENALISED, distort, generate
from tests.support.in_process import in_process
from vllm_toy.integration import recording
from vllm_toy.integration.requests import UNRECORDED_ARGUMENT
from vllm_toy.oracle.sampler.records import Evidence
from vllm_toy.results.skipped import Reason
from vllm_toy.trace.engine_runs import EngineRun, RecordedRun
from vllm_toy.trace.recording import Draws, FolderWriter, Recording, read_draws
from vllm_toy.trace.schema import to_line
from vllm_toy.verification.collector import Collector
from vllm_toy.verification.draws import draws_of
from vllm_toy.verification.exchange import Answer, Request

TOKENS = 24


@pytest.fixture(scope="module")
def llm(checkpoint):
    """Its steps are too small for a long prompt, and its cache for all requests at once."""
    options = {"max_num_batched_tokens": 32, "num_gpu_blocks_override": 12, "block_size": 16}
    with in_process(checkpoint("llama"), max_model_len=128, enforce_eager=True, **options) as llm:
        yield llm


def answer(request_id, generated):
    request = Request(request_id, (1,), len(generated), salt="")
    return Answer(request, (1,), tuple(generated), {}, request_id=request_id)


def record(llm, folder, settings, whole_up_to=100, **more):
    collector = Collector(
        lambda method, *args: llm.collective_rpc(method, args=args), folder, whole_up_to
    )
    collector.start()
    outputs = generate(llm, settings, TOKENS, **more)
    collector.stop()
    assert collector.problem is None
    answers = [answer(x.request_id, x.outputs[0].token_ids) for x in outputs]
    return draws_of(RecordedRun(EngineRun("model"), folder), answers)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("whole_up_to", "extra_args"),
    [(100, {UNRECORDED_ARGUMENT: True}), (None, None)],
    ids=["unrecorded requests", "hidden parts"],
)
def test_every_token_leaves_evidence_through_chunks_and_preemption(
    llm, tmp_path, monkeypatch, whole_up_to, extra_args
):
    steps = []
    update = recording.Requests.update
    monkeypatch.setattr(recording.Requests, "update", lambda *x: steps.append(x[1]) or update(*x))
    found = record(llm, tmp_path, MIXED, whole_up_to, extra_args=extra_args)
    assert any(step.preempted_req_ids for step in steps)
    assert not found.skipped
    (drawn,) = found.by_replica
    assert len(drawn) == len(MIXED) * TOKENS
    assert [x for _, x in drawn if x.skipped or x.violations] == []
    for settings, by_index in zip(MIXED, found.by_answer.values(), strict=True):
        assert list(by_index) == list(range(TOKENS))
        assert ("grammar" in by_index[0].settings) == ("structured_outputs" in settings)
    assert not Recording.all_in(tmp_path)[0].index.pieces


@pytest.mark.engine
def test_logits_are_copied_before_the_sampler_changes_them(llm, tmp_path, monkeypatch):
    distort(monkeypatch, llm, lambda logits: logits.neg_())
    (drawn,) = record(llm, tmp_path, [PENALISED]).by_replica
    assert all(x.violations for _, x in drawn)


@pytest.mark.engine
def test_an_engine_whose_sampler_cannot_be_judged_says_why(llm, tmp_path, monkeypatch):
    (config,) = llm.collective_rpc(lambda worker: worker.vllm_config.model_config)
    monkeypatch.setattr(config, "logits_processors", ["theirs:Processor"])
    found = record(llm, tmp_path, [PENALISED])
    assert (found.by_replica, [x.bars_a_pass for x in found.skipped]) == ((), [False])
    assert "custom logits processors" in found.skipped[0].why


def test_tokens_that_a_recording_lacks_bar_a_pass(tmp_path):
    kept = Evidence("7-suffix", 0, log_e_values={"hotter": -math.inf})
    writer = FolderWriter(tmp_path)
    writer.add_draws(to_line(Draws(0, [kept, Evidence("8-suffix", 1)])))
    writer.seal()
    assert read_draws(tmp_path)[0].evidence[0] == kept
    asked = answer("7", [4, 5, 6])
    found = draws_of(RecordedRun(EngineRun("model"), tmp_path), [asked])
    assert found.by_answer == {asked: {0: kept}}
    assert [(x.reason, x.what) for x in found.skipped] == [
        (Reason.PARTS_LOST, "the sampler on 2 tokens")
    ]
