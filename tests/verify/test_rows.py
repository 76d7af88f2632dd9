"""The rule that tells a part's rounding from a fault, on rows of known error."""

import math
from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy.oracle.modules.batch import Logprobs
from vllm_toy.oracle.modules.judge import PARTS, find_suspects
from vllm_toy.oracle.modules.row_errors import RowErrors
from vllm_toy.reference.noise import BFLOAT16
from vllm_toy.reference.source import Formats

WIDTH = 128
NOISE = 2 * BFLOAT16
seeds = st.integers(0, 2**31)
lengths = st.lists(st.integers(8, 60), min_size=1, max_size=5)


def rows_of(lengths, seed, change=lambda got, request: got):
    generator = torch.Generator().manual_seed(seed)
    request = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    expected, rounding = torch.randn(2, len(request), WIDTH, generator=generator)
    expected = expected * torch.logspace(-3, 3, len(request))[:, None]
    difference = change(expected * (1 + NOISE * rounding), request) - expected
    size = expected.norm(dim=1)
    return RowErrors(
        error=difference.norm(dim=1),
        unexplained=difference.norm(dim=1),
        reach=torch.zeros_like(size),
        noise=NOISE * size,
        size=size,
        gain=(difference * expected).sum(dim=1) / size**2,
        gain_noise=torch.full_like(size, NOISE * math.sqrt(3 / WIDTH)),
        gain_floor=torch.zeros_like(size),
        max_abs_error=difference.abs().amax(dim=1),
        is_tied=torch.zeros(len(request), dtype=torch.bool),
        request=request,
        position=torch.cat([torch.arange(length) for length in lengths]),
        is_decode=torch.zeros(len(request), dtype=torch.bool),
        rank=torch.zeros_like(request),
    )


@given(lengths, seeds)
def test_rounding_is_never_suspect(lengths, seed):
    assert not find_suspects(rows_of(lengths, seed), PARTS, BFLOAT16).wrong.any()


@given(lengths, seeds, st.sampled_from([0.99, 1.01]))
def test_a_gain_of_one_percent_shows_in_any_one_request(lengths, seed, gain):
    last = len(lengths) - 1

    def change(got, request):
        return torch.where((request == last)[:, None], gain * got, got)

    rows = rows_of(lengths, seed, change)
    assert find_suspects(rows, PARTS, BFLOAT16).wrong[rows.request == last].all()


@given(lengths, seeds, st.integers(0, 7))
def test_one_far_row_is_excused_only_if_another_routing_explains_it(lengths, seed, place):
    rows = rows_of(lengths, seed)
    is_it = torch.arange(len(rows)) == place
    error = rows.error.where(~is_it, 0.1 * rows.size)
    far = replace(rows, error=error, unexplained=error, is_tied=is_it)
    assert torch.equal(find_suspects(far, PARTS, BFLOAT16).wrong, is_it)

    rerouted = find_suspects(replace(far, unexplained=rows.error), PARTS, BFLOAT16)
    assert (rerouted.wrong.any(), torch.equal(rerouted.excused, is_it)) == (False, True)


def test_ties_do_not_excuse_a_fault_in_every_row():
    rows = rows_of([40], 0, lambda got, request: 2.5 * got)
    assert find_suspects(replace(rows, is_tied=~rows.is_tied), PARTS, BFLOAT16).wrong.all()


def compared(logits, devices):
    top = devices.log_softmax(dim=1).topk(20)
    listed = Logprobs(torch.arange(len(logits)), top.indices, top.values)
    view, got = listed.beside(logits, Formats("float32"))
    return (got - view.values(logits)).abs().max()


@given(st.integers(21, 2000))
def test_equal_logits_have_no_error_at_all(vocabulary):
    logits = torch.zeros(1, vocabulary)
    assert compared(logits, logits) == 0


def test_a_best_token_that_the_device_leaves_out_counts():
    logits = torch.randn(1, 300)
    logits[0, 7] = 10
    assert compared(logits, logits + 3) < 1e-5
    assert compared(logits, logits.index_fill(1, torch.tensor(7), -10)) > 5
