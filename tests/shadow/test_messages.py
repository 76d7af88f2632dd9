"""What a worker sends to the reference's process, and what that makes of it."""

import dataclasses
import multiprocessing
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy.reference.layout import EngineModules
from vllm_toy.reference.source import Formats, NoReference, Source
from vllm_toy.shadow.model import process
from vllm_toy.shadow.model.messages import JudgeRequest, ReferenceSetup, receive, send

KINDS = st.tuples(
    st.sampled_from([torch.bfloat16, torch.float32, torch.long, torch.bool]),
    st.sampled_from([(2,), (2, 3), (3, 2), (0, 3)]),
)
EARLY = ReferenceSetup(Source("model"), Formats("float32"), max_memory=1)
WHOLE = dataclasses.replace(EARLY, engine=EngineModules("layers", [], set(), []), scales={0: 1.0})


@given(st.lists(KINDS, max_size=12))
def test_tensors_arrive_under_their_names(kinds):
    sent = {str(n): torch.randint(9, shape).to(dtype) for n, (dtype, shape) in enumerate(kinds)}
    ours, theirs = multiprocessing.Pipe()
    send(ours, JudgeRequest(["mlp"], [1]), sent)
    message, received = receive(theirs, JudgeRequest)
    assert message == JudgeRequest(["mlp"], [1])
    torch.testing.assert_close(received, sent, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("setups", "built", "used"),
    [
        ([WHOLE], ["late"], "late"),
        ([EARLY, WHOLE], ["early"], "early"),
        ([EARLY, WHOLE], [NoReference("planted"), "late"], "late"),
        (
            [dataclasses.replace(EARLY, formats=Formats("float16")), WHOLE],
            ["early", "late"],
            "late",
        ),
    ],
)
def test_a_reference_that_was_built_early_is_used_only_if_it_is_the_right_one(
    monkeypatch, setups, built, used
):
    monkeypatch.setattr(process, "_build", mock.Mock(side_effect=built))
    ours, theirs = multiprocessing.Pipe()
    for setup in setups:
        send(ours, setup, {})
    assert process._set_up(theirs) == (WHOLE, used)
