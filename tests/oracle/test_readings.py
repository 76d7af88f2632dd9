"""What an engine leaves to the next module is found again, whichever it is."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy.oracle.modules.activations import Held, Reading
from vllm_toy.reference.layout import Point


@given(st.integers(1, 4), st.booleans(), st.booleans(), st.booleans(), st.integers(1, 9))
def test_the_reading_restores_the_references_tensor(ranks, is_split, adds, scales, num_rows):
    shares = torch.randn(ranks, num_rows, 32)
    residual = torch.randn(num_rows, 32)
    expected = (shares.sum(dim=0) + adds * residual) * (11.0 if scales else 1.0)
    held = Held(list(shares) if is_split else [shares.sum(dim=0)] * ranks, [residual] * ranks)
    found = held.read(held.likeliest(expected, 11.0, lambda: True))
    torch.testing.assert_close(found[0], expected)


def test_shares_that_nobody_sums_are_not_summed():
    shares = torch.randn(2, 5, 32)
    held = Held(list(shares), None)
    found = held.read(held.likeliest(shares.sum(dim=0), 1.0, lambda: False))
    assert torch.equal(torch.stack(found), shares)


@given(st.booleans(), st.integers(0, 40))
def test_a_point_survives_a_saved_case(is_output, turn):
    point = Point("model.layers.3.mlp", is_output, turn)
    assert Point.parse(str(point)) == point


def test_shares_are_summed_however_wrong_their_sum_is():
    shares = torch.randn(2, 5, 32)
    held = Held(list(8 * shares), None)
    assert held.likeliest(shares.sum(dim=0), 1.0, lambda: True).over_ranks


def test_the_stream_is_rounded_as_the_engine_keeps_it():
    """SmolLM2 cancels a huge residual in its first token, which leaves that rounding behind."""
    hidden, residual = torch.tensor([[3.0, 1.0]]), torch.tensor([[1024.0, 1.0]])
    reading = Reading(over_ranks=False, with_residual=True, scale=1.0)
    (stream,) = Held([hidden], [residual], torch.bfloat16).read(reading)
    assert torch.equal(stream, (hidden.bfloat16() + residual.bfloat16()).float())
    assert Held([hidden], [residual]).read(reading)[0].tolist() == [[1027.0, 2.0]]
