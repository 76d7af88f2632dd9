"""Rejected drafts leave the history, whenever the scheduler hears of them."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy.integration.caches import KV
from vllm_toy.integration.coverage import why_positions_unknown
from vllm_toy.integration.requests import Requests
from vllm_toy.shadow.decoder.history import KVHistory

PROMPT = [7, 8, 9]


def scheduler_output(start, length, num_drafts=0):
    new = SimpleNamespace(
        req_id="r",
        prompt_token_ids=PROMPT,
        prompt_embeds=None,
        block_ids=([1],),
        mm_features=[],
        sampling_params=None,
        lora_request=None,
        num_computed_tokens=0,
    )
    names = ["r"] if start else []
    cached = SimpleNamespace(
        req_ids=names, new_block_ids=[None] * len(names), num_computed_tokens=[start] * len(names)
    )
    return SimpleNamespace(
        finished_req_ids=set(),
        preempted_req_ids=None,
        scheduled_new_reqs=[] if start else [new],
        scheduled_cached_reqs=cached,
        num_scheduled_tokens={"r": length},
        scheduled_spec_decode_tokens={"r": [-1] * num_drafts} if num_drafts else {},
        scheduled_encoder_inputs={},
    )


def test_a_prompt_keeps_its_length_when_its_cached_embeddings_are_cut_off():
    step = scheduler_output(0, 3)
    cut = {"prompt_embeds": torch.ones(3, 4), "prompt_embeds_offset": 16, "num_computed_tokens": 16}
    vars(step.scheduled_new_reqs[0]).update(cut, prompt_token_ids=None)
    requests = Requests(parity=False)
    requests.update(step)
    assert requests.segments["r"].request.prompt_length == 19


def piece(numbers):
    key = torch.tensor(numbers).view(-1, 1, 1)
    return KV(key, -key)


# A step's accepted and rejected drafts, and whether the next is scheduled without knowing that.
STEPS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.booleans()), max_size=12)


@given(STEPS, st.booleans())
def test_the_history_holds_just_the_accepted_tokens(steps, is_async):
    requests = Requests(parity=False)
    requests.update(scheduler_output(0, len(PROMPT)))
    history = KVHistory(slice(0, 1))
    history.append(piece(PROMPT))
    kept = list(PROMPT)
    unheard = 0
    for step, (accepted, rejected, is_late) in enumerate(steps, 1):
        num_drafts = accepted + rejected
        requests.update(scheduler_output(len(kept) + unheard, 1 + num_drafts, num_drafts))
        segment = requests.segments["r"]
        history.drop_rejected(segment)

        assert segment.phase == "decode"
        assert history.length == segment.start
        assert (segment.overshoot.tokens() if segment.overshoot else 0) == unheard
        keys = torch.cat(history.keys)
        assert keys.flatten().tolist()[: len(kept)] == kept
        assert torch.equal(torch.cat(history.values), -keys)
        assert history.nbytes == 2 * keys.nbytes

        tokens = [100 * step + place for place in range(segment.length)]
        history.append(piece(tokens))
        kept += tokens[: 1 + accepted]
        unheard = rejected if is_async and is_late else 0
        if is_async and num_drafts:
            requests.rejections.note(["other", "r"], torch.tensor([99, rejected]))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"max_concurrent_batches": 3}, "over two steps in flight"),
        ({"use_v2_model_runner": False}, "older model runner"),
        ({"speculative_config": SimpleNamespace(enable_adaptive_verification=True)}, "adaptive"),
        ({"speculative_config": None, "max_concurrent_batches": 3}, None),
    ],
)
def test_positions_that_only_the_device_knows_are_a_reason(changes, reason):
    usual = {
        "speculative_config": SimpleNamespace(),
        "scheduler_config": SimpleNamespace(async_scheduling=True),
        "max_concurrent_batches": 2,
    }
    found = why_positions_unknown(SimpleNamespace(**usual | changes))
    assert found is None if reason is None else reason in found
