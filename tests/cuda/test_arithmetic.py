"""The bed's corrections to Triton's interpreter, against torch."""

from pathlib import Path

import pytest
import torch

from tests.cuda.engines import on_the_bed

PROGRAM = Path(__file__).parent / "programs" / "arithmetic.py"
NARROW = [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]

X, Y = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))
# Steps of 1/256 from 1 to 2 hold ties for every format; scaled, they are subnormal or too large.
_STEPS = 1 + torch.arange(256) / 256
EDGES = torch.cat([_STEPS, -_STEPS * 2**-8, _STEPS * 2**-15, _STEPS * 2**15]).view(32, 32)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arithmetic")
    torch.save({"x": X, "y": Y, "edges": EDGES}, folder / "in.pt")
    done = on_the_bed("python", PROGRAM, "in.pt", "out.pt", cwd=folder)
    assert done.returncode == 0, done.stderr
    return torch.load(folder / "out.pt")


def assert_product(result, left, right):
    torch.testing.assert_close(result.double(), left.double() @ right.double(), rtol=0, atol=1e-5)


def as_tf32(x):
    """Eleven significant bits, cut off towards zero."""
    fraction, exponent = x.frexp()
    return torch.ldexp((fraction * 2**11).trunc() / 2**11, exponent)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_casts_round_to_nearest_even_and_saturate(results, dtype):
    expected = EDGES.clamp(max=torch.finfo(dtype).max).to(dtype)
    assert torch.equal(results["narrowed", dtype].float(), expected.float())
    assert torch.equal(results["widened", dtype], X.to(dtype).float())


def test_bfloat16_arithmetic_rounds_after_each_operation(results):
    x, y = X.bfloat16(), Y.bfloat16()
    assert torch.equal(results["formula"], torch.where(x < y, x * y + 1.5, -x - y))
    torch.testing.assert_close(results["row_sums"], x.sum(1))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_dot_multiplies_narrow_values_and_sums_in_float32(results, dtype):
    assert_product(results["dot", dtype], X.to(dtype), Y.to(dtype))


@pytest.mark.parametrize("precision", [None, "tf32"])
def test_dot_works_in_tf32_by_default(results, precision):
    assert_product(results["dot", precision], as_tf32(X), as_tf32(Y))
    assert (results["dot", precision] - X @ Y).abs().max() > 1e-3


@pytest.mark.parametrize("precision", ["ieee", "tf32x3", "ieee by default"])
def test_dot_works_in_float32_on_request(results, precision):
    assert_product(results["dot", precision], X, Y)
