"""Gives Triton's interpreter a GPU's arithmetic.

The interpreter holds bfloat16 and float8 as integers. Left alone, it adds and multiplies those
integers, rounds towards zero, and computes `tl.dot` on float32 without TF32.
"""

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# By Triton's name for it, each format that numpy lacks.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_BITS = {1: torch.uint8, 2: torch.uint16}
_TF32_BITS = np.uint32(0xFFFFE000)

_stock_cast = InterpreterBuilder.cast_impl
_stock_fp_to_fp = InterpreterBuilder.create_fp_to_fp
_stock_binary_op = InterpreterBuilder.binary_op
_stock_unary_op = InterpreterBuilder.unary_op
_stock_fma = InterpreterBuilder.create_fma
_stock_sum = interpreter.ReduceOps.sum


def _is_narrow(dtype: tl.dtype) -> bool:
    return dtype.scalar.name in _NARROW


def _widened(x: TensorHandle) -> TensorHandle:
    if not _is_narrow(x.dtype):
        return x
    values = torch.from_numpy(np.array(x.data)).view(_NARROW[x.dtype.scalar.name])
    return TensorHandle(values.float().numpy(), tl.float32)


def _narrowed(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """Rounds to the nearest, and ties to even. Float8 saturates, as it does on a GPU."""
    target = _NARROW[dtype.scalar.name]
    wide = torch.from_numpy(np.array(values, dtype=np.float32))
    if target.itemsize == 1:
        wide = wide.clamp(torch.finfo(target).min, torch.finfo(target).max)
    return TensorHandle(wide.to(target).view(_BITS[target.itemsize]).numpy(), dtype.scalar)


def _cast(builder, x, dtype):
    if _is_narrow(dtype):
        return _narrowed(_widened(x).data, dtype)
    return _stock_cast(builder, _widened(x), dtype)


def _fp_to_fp(builder, x, dtype, rounding_mode):
    if rounding_mode == ir.ROUNDING_MODE.RTZ:
        return _stock_fp_to_fp(builder, x, dtype, rounding_mode)
    return _cast(builder, x, dtype)


def _binary_op(builder, left, right, op):
    if not _is_narrow(left.dtype):
        return _stock_binary_op(builder, left, right, op)
    result = op(_widened(left).data, _widened(right).data)
    return TensorHandle(result, tl.int1) if result.dtype == bool else _narrowed(result, left.dtype)


def _unary_op(builder, x, op):
    result = _stock_unary_op(builder, _widened(x), op)
    return _narrowed(result.data, x.dtype) if _is_narrow(x.dtype) else result


def _fma(builder, x, y, z):
    result = _stock_fma(builder, _widened(x), _widened(y), _widened(z))
    return _narrowed(result.data, z.dtype) if _is_narrow(z.dtype) else result


def _sum(reduction, x):
    if not _is_narrow(x.dtype):
        return _stock_sum(reduction, x)
    total = _widened(x.handle).data.sum(axis=reduction.axis, keepdims=reduction.keep_dims)
    bits = _narrowed(np.atleast_1d(total), x.dtype).data.reshape(total.shape)
    return reduction.to_tensor(bits, x.dtype)


def _dot_operand(x: TensorHandle, precision: ir.INPUT_PRECISION) -> np.ndarray:
    if x.dtype.scalar.is_fp32() and precision == ir.INPUT_PRECISION.TF32:
        # Triton hands float32 to the tensor cores as it is, and they ignore the last 13 bits.
        return (x.data.view(np.uint32) & _TF32_BITS).view(np.float32)
    return _widened(x).data


def _dot(builder, left, right, accumulator, precision, max_num_imprecise_acc):
    product = np.matmul(
        _dot_operand(left, precision), _dot_operand(right, precision), dtype=accumulator.data.dtype
    )
    return TensorHandle(product + accumulator.data, accumulator.dtype.scalar)


def install() -> None:
    InterpreterBuilder.get_bf16 = lambda builder, value: _narrowed(np.array([value]), tl.bfloat16)
    InterpreterBuilder.cast_impl = _cast
    InterpreterBuilder.create_fp_to_fp = _fp_to_fp
    InterpreterBuilder.binary_op = _binary_op
    InterpreterBuilder.unary_op = _unary_op
    InterpreterBuilder.create_fma = _fma
    InterpreterBuilder.create_dot = _dot
    interpreter.ReduceOps.sum = _sum
