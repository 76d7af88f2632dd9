"""Tests of the emulated device itself. test_commands.py runs them on the bed."""

import pytest
import torch
from habana_frameworks.bed import compiler, counters
from habana_frameworks.torch.hpex.kernels import FusedSDPA


@pytest.fixture
def x():
    return torch.arange(6.0).view(3, 2).to("hpu")


def test_views_share_memory_and_copies_do_not(x):
    before = x.cpu()
    x[1].mul_(10)
    assert x.device.type == "hpu"
    assert x.tolist() == [[0, 1], [20, 30], [4, 5]]
    assert before[1].tolist() == [2, 3]


@pytest.mark.parametrize("op", [torch.add, lambda a, b: a @ b.T, lambda a, b: torch.cat([a, b])])
def test_host_and_device_tensors_do_not_mix(x, op):
    with pytest.raises(RuntimeError, match="same device"):
        op(x, torch.ones(3, 2))


@pytest.mark.parametrize(
    "make",
    [
        torch.view_as_complex,
        lambda x: torch.polar(x, x),
        lambda x: torch.ones(2, dtype=torch.complex64).to(x.device),
    ],
)
def test_there_are_no_complex_dtypes(x, make):
    with pytest.raises(RuntimeError, match="no complex dtypes"):
        make(x)


def test_float64_is_narrowed_silently():
    precise = torch.tensor([1 + 2**-40], dtype=torch.float64)
    assert precise.to("hpu").double().item() == 1


@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.cpu,
        torch.Tensor.tolist,
        torch.nonzero,
        lambda x: x[x > 1],
        lambda x: x.sum().item(),
    ],
)
def test_a_read_is_counted(x, read):
    counters.reset()
    read(x)
    assert counters.reads() == 1


def test_a_queued_copy_is_no_read(x):
    counters.reset()
    x.to("cpu", non_blocking=True)
    assert counters.reads() == 0


def test_arithmetic_reads_nothing_and_counts_distinct_shapes(x):
    counters.reset()
    for rows in (1, 2, 2, 3):
        x[:rows].exp()
    assert counters.reads() == 0
    assert counters.shapes() == {"aten::exp": 3}


def test_a_graph_break_gives_two_graphs(x):
    def broken(x):
        doubled = x * 2
        torch._dynamo.graph_break()
        return doubled + 1

    compiler.graphs.clear()
    assert torch.compile(broken, backend="hpu_backend")(x)[2].tolist() == [9, 11]
    assert len(compiler.graphs) == 2


def test_the_kernels_contract_holds_on_the_device(x):
    q = x[None, None]
    blind = torch.zeros(1, 1, 1, 3, dtype=torch.bool, device="hpu")
    with pytest.raises(RuntimeError, match="no row is fully masked"):
        FusedSDPA.apply(q, q, q, blind)
