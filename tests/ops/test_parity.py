"""The cases of `vllm-toy parity`, on every device."""

import pytest
import torch

from tests.support import gaudi
from vllm_toy.compare.parity_cases import CASES
from vllm_toy.compare.parity_suite import run_case
from vllm_toy.ops import hpu

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def assert_passes(case, device):
    result = run_case(case, torch.device(device))
    assert result.verdict == "rounding", "\n".join(
        [result.error or "", *map(str, result.findings.values())]
    )


@every_case
@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.cuda),
        pytest.param("hpu", marks=pytest.mark.hpu),
    ],
)
def test_on_a_device(case, device):
    assert_passes(case, device)


@every_case
def test_on_the_stand_in_for_habanas_library(case):
    with gaudi.standin() as kernels:
        assert_passes(case, "cpu")
    assert kernels.calls


def test_a_kernel_that_attends_to_padding_is_caught(monkeypatch):
    attend = hpu.attend_padded
    monkeypatch.setattr(
        hpu, "attend_padded", lambda q, k, v, is_real: attend(q, k, v, torch.ones_like(is_real))
    )
    with gaudi.standin():
        result = run_case(next(case for case in CASES if "129" in case.name), torch.device("cpu"))
    assert (result.verdict, result.findings["attention"].causes[0]) == ("bug", "mask_dropped")
