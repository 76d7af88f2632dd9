"""Runs small Triton kernels on the tensors in one file, and saves their results in another."""

import os
import sys

import torch
from vllm.triton_utils import tl, triton

SIZE = tl.constexpr(32)


@triton.jit
def _square():
    return tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _cast(x, out):
    tl.store(out + _square(), tl.load(x + _square()).to(out.dtype.element_ty))


@triton.jit
def _formula(x, y, out):
    left = tl.load(x + _square())
    right = tl.load(y + _square())
    tl.store(out + _square(), tl.where(left < right, left * right + 1.5, -left - right))


@triton.jit
def _row_sums(x, out):
    tl.store(out + tl.arange(0, SIZE), tl.sum(tl.load(x + _square()), axis=1))


@triton.jit
def _dot(x, y, out, precision: tl.constexpr):
    product = tl.dot(tl.load(x + _square()), tl.load(y + _square()), input_precision=precision)
    tl.store(out + _square(), product)


def cast(x, dtype):
    out = torch.empty_like(x, dtype=dtype)
    _cast[(1,)](x, out)
    return out


def dot(x, y, precision=None):
    out = torch.empty_like(x, dtype=torch.float32)
    _dot[(1,)](x, y, out, precision)
    return out


def results_for(x, y, edges):
    results = {}
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        results["narrowed", dtype] = cast(edges, dtype)
        results["widened", dtype] = cast(x.to(dtype), torch.float32)
        results["dot", dtype] = dot(x.to(dtype), y.to(dtype))
    results["formula"] = torch.empty_like(x, dtype=torch.bfloat16)
    _formula[(1,)](x.bfloat16(), y.bfloat16(), results["formula"])
    results["row_sums"] = torch.empty(len(x), dtype=torch.bfloat16)
    _row_sums[(1,)](x.bfloat16(), results["row_sums"])
    for precision in (None, "tf32", "tf32x3", "ieee"):
        results["dot", precision] = dot(x, y, precision)
    os.environ["TRITON_F32_DEFAULT"] = "ieee"
    results["dot", "ieee by default"] = dot(x, y)
    return results


if __name__ == "__main__":
    torch.save(results_for(**torch.load(sys.argv[1])), sys.argv[2])
