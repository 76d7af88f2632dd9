"""Which tokens are copied for the reference, and how ranks put their heads together."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy.integration.requests import Placeholder, RequestState, Segment
from vllm_toy.integration.runners import Placement
from vllm_toy.shadow.model import ranks, sender
from vllm_toy.shadow.model.sample import CallId
from vllm_toy.shadow.model.selection import TokenSelector, locate_in_call
from vllm_toy.trace.parts import RowSkip

IMAGE = range(5, 12)


@st.composite
def steps(draw):
    segments = []
    for name in range(draw(st.integers(1, 12))):
        request = RequestState(str(name), 40, [], [], uses_lora=draw(st.integers(0, 5)) == 0)
        if draw(st.booleans()):
            request.placeholders.append(Placeholder(IMAGE.start, None, len(IMAGE)))
        start = draw(st.integers(0, 50))
        segments.append(Segment(request, start, draw(st.integers(1, max(1, 40 - start)))))
    return segments


def copied(segments, selections, limit):
    """The tokens that the captured's runs reach in the call, and those that it says it holds."""
    call = [(x.request, position) for x in segments for position in range(x.start, x.end)]
    runner = SimpleNamespace(placement=lambda x: Placement(0, call.index((x.request, x.start))))
    captured = locate_in_call(selections, runner, limit)
    if captured is None:
        return []
    reached = [token for run in captured.runs for token in call[run]]
    assert reached == [
        (x.request, x.start + row) for x, rows in captured.selections for row in rows
    ]
    for request, position in reached:
        assert not request.uses_lora
        assert not (request.placeholders and position in IMAGE)
    return reached


@given(steps(), st.integers(1, 60))
def test_every_token_of_a_full_check_is_copied_or_counted(segments, room):
    selections, skipped = TokenSelector(has_mrope=False, max_tokens=room).everything(segments)
    tokens = copied(segments, selections, None)
    assert len(tokens) <= room
    assert len(tokens) + skipped.total() == sum(segment.length for segment in segments)
    assert skipped[RowSkip.LORA] == sum(x.length for x in segments if x.request.uses_lora)


@given(steps(), st.integers(0, 100))
def test_a_sample_is_small_and_holds_its_first_selection(segments, seed):
    selections, _ = TokenSelector(has_mrope=False, max_tokens=256).sample(segments, seed)
    tokens = copied(segments, selections, 8)
    assert len(tokens) == min(8, sum(len(selection.rows) for selection in selections))
    assert not selections or selections[0].segment.request in {request for request, _ in tokens}


@pytest.mark.parametrize("absent", [None, 2])
def test_ranks_join_their_heads_and_hold_a_shared_kv_head_once(tmp_path, monkeypatch, absent):
    monkeypatch.setattr(ranks, "_PATIENCE_SECONDS", 0)
    query, key = torch.randn(3, 8, 4), torch.randn(3, 2, 4)
    exchanges = [ranks.RankExchange(tmp_path / "ranks", rank, 4, kv_copies=2) for rank in range(4)]
    pieces = [
        {"kernel/0/query": [query.chunk(4, 1)[rank]], "kernel/0/key": [key.chunk(2, 1)[rank // 2]]}
        for rank in range(4)
    ]
    exchanges[0].announce(7)
    for rank in {1, 2, 3} - {absent}:
        exchanges[rank].hand_over(
            CallId(exchanges[rank].announced(), 0), pieces[rank], lambda: None
        )
    first = SimpleNamespace(call=CallId(7, 0), pieces=pieces[0])
    assert exchanges[0].join(first) == (absent is None)
    if absent is None:
        assert torch.equal(first.pieces["kernel/0/query"][0], query)
        assert torch.equal(first.pieces["kernel/0/key"][0], key)


def test_ranks_leave_only_what_fits_and_can_still_be_judged(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "_MAX_WAITING_BYTES", 14_000)
    monkeypatch.setattr(sender, "start_thread", lambda *_: None)
    first, second = (ranks.RankExchange(tmp_path, rank, 2, kv_copies=1) for rank in range(2))
    context = mock.MagicMock()
    context.budget.idle_seconds.return_value = 0
    leader = sender.Sender(
        mock.Mock(ask=lambda *_: None), None, mock.Mock(), context, first, bool, lambda: None
    )

    def step(number):
        """Two such samples wait for the reference, and three fit the folder."""
        call = CallId(number, 0)
        second.hand_over(call, {"module/mlp": [torch.zeros(1000)]}, lambda: None)
        leader.add(mock.MagicMock(call=call, tokens=[mock.Mock()] * 32, is_urgent=False))

    def steps_held():
        return sorted(int(path.name[0]) for path in tmp_path.glob("*.heads"))

    for number in (1, 2, 3, 4):
        step(number)
    assert steps_held() == [1, 2, 3]
    leader._send_next()
    assert steps_held() == [3]
    leader.end(RowSkip.NO_REFERENCE, "it died")
    step(5)
    assert (steps_held(), second.has_ended()) == ([], True)
