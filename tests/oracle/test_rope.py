import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy import check_rope
from vllm_toy.errors import InputError

FREQUENCIES = 10000.0 ** -(torch.arange(0, 32, 2) / 32)


def rotate(x, angles, interleaved=True):
    """In the dtype of `x`, as transformers does."""
    cos = angles.cos().to(x.dtype)[:, None]
    sin = angles.sin().to(x.dtype)[:, None]
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    parts = a * cos - b * sin, a * sin + b * cos
    return torch.stack(parts, dim=-1).flatten(-2) if interleaved else torch.cat(parts, dim=-1)


def grid_angles(*grids, axes=(0, 1), parities=(0, 1), shift=0):
    at = (
        torch.cat([torch.cartesian_prod(torch.arange(h), torch.arange(w)) for h, w in grids])
        + shift
    )
    return torch.cat(
        [at[:, a, None] * FREQUENCIES[p::2] for a, p in zip(axes, parities, strict=True)], dim=1
    )


def check(angles, pairs_adjacent=True, dtype=torch.bfloat16, **spec):
    q = torch.randn(len(angles), 4, 32).to(dtype)
    k = torch.randn(len(angles), 2, 32).to(dtype)
    return check_rope(q, k, *(rotate(x, angles, pairs_adjacent) for x in (q, k)), **spec)


@given(
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.booleans(),
    st.integers(0, 131072),
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=3),
)
def test_sound_rotations_are_rounding(dtype, interleaved, start, grids):
    positions = torch.arange(start, start + 16)
    cases = (
        (positions[:, None] * FREQUENCIES, {"positions": positions}),
        (grid_angles(*grids), {"grids": grids}),
    )
    for angles, spec in cases:
        assert (
            check(angles, interleaved, dtype, interleaved=interleaved, **spec).verdict == "rounding"
        )


@pytest.mark.parametrize(
    ("grids", "angles"),
    [
        ([(2, 8)], grid_angles((8, 2))),
        ([(2, 8)], grid_angles((2, 8), axes=(1, 0))),
        ([(2, 8)], grid_angles((2, 8), axes=(0, 0), parities=(0, 0))),
        ([(2, 3), (2, 5)], grid_angles((2, 8))),
    ],
)
def test_wrong_grid(grids, angles):
    finding = check(angles, grids=grids)
    assert (finding.verdict, finding.causes) == ("bug", ("rope_grid",))


@pytest.mark.parametrize("interleaved", [True, False])
def test_wrong_pairing(interleaved):
    finding = check(grid_angles((2, 8)), not interleaved, grids=[(2, 8)], interleaved=interleaved)
    assert finding.causes == ("rope_pairing",)


def test_zeroed_frequencies():
    assert check(torch.zeros(16, 16), positions=range(16)).causes == ("rope_missing",)


def test_angles_in_bfloat16():
    positions = torch.arange(4096, 4112)
    angles = (positions.bfloat16()[:, None] * FREQUENCIES.bfloat16()).float()
    assert check(angles, positions=positions).causes == ("rope_low_precision",)


def test_a_constant_offset_is_no_fault():
    assert check(grid_angles((2, 8), shift=5), grids=[(2, 8)]).verdict == "rounding"


def test_an_offset_in_part_of_a_sequence_is_a_fault():
    positions = torch.arange(20, 24)
    assert check((positions[:, None] - 20) * FREQUENCIES, positions=positions).verdict == "bug"


@pytest.mark.parametrize("spec", [{}, {"grids": [(3, 3)]}, {"positions": [1]}, {"grids": [16]}])
def test_bad_positions(spec):
    with pytest.raises(InputError, match=r"positions|grids"):
        check(torch.zeros(16, 16), **spec)
