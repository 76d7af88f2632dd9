"""A checkpoint's tensors with their quantisation undone."""

import math

import torch
from torch import Tensor

from vllm_toy.reference.quantisation import Quantisation
from vllm_toy.reference.source import NoReference, first_line
from vllm_toy.reference.stored import StoredTensors

_PACKED = ("qweight", "weight_packed")
_SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight")  # All three multiply.
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where a word holds each of its eight columns.


class Dequantised:
    def __init__(self, stored: StoredTensors, declared: Quantisation | None) -> None:
        self._stored = stored
        self._declared = declared

    @property
    def names(self) -> list[str]:
        """A packed weight goes by the name that it had before."""
        return [_before_packing(name) for name in self._stored.names]

    def read(self, name: str) -> Tensor:
        """A quantised weight comes as float32 `[outputs, inputs]`, and any other as stored."""
        as_stored = self._stored.read(name) if name in self._stored else None
        if as_stored is not None and not _is_quantised(as_stored):
            return as_stored
        if self._declared is None:
            raise NoReference(f"{name} is quantised, and its configuration does not say how")
        module = name.removesuffix(".weight")
        try:
            if as_stored is None:
                return self._unpacked(module, self._declared)
            return self._scaled(module, as_stored, self._declared)
        except (RuntimeError, ValueError, IndexError) as error:  # Shapes that do not fit.
            raise NoReference(f"we cannot dequantise {name}: {first_line(error)}") from None

    def input_limit(self, name: str) -> float | None:
        """Where the inputs of this weight saturate, if their scale is fixed."""
        scale = self._beside(name.removesuffix(".weight"), *_INPUT_SCALES)
        if scale is None:
            return None
        return float(scale.float().max()) * torch.finfo(torch.float8_e4m3fn).max

    def _beside(self, module: str, *names: str) -> Tensor | None:
        paths = (f"{module}.{name}" for name in names)
        return next((self._stored.read(path) for path in paths if path in self._stored), None)

    def _needed(self, module: str, *names: str) -> Tensor:
        found = self._beside(module, *names)
        if found is None:
            raise ValueError(f"it has no {names[0]}")
        return found

    def _scaled(self, module: str, levels: Tensor, declared: Quantisation) -> Tensor:
        scale = self._needed(module, *_SCALES)
        if levels.dtype not in (torch.float8_e4m3fn, torch.int8) or not scale.is_floating_point():
            raise ValueError(f"it is {levels.dtype}, with scales of {scale.dtype}")
        zero = self._beside(module, "weight_zero_point")
        return _affine(levels, scale, zero, declared.block)

    def _unpacked(self, module: str, declared: Quantisation) -> Tensor:
        words = self._needed(module, *_PACKED)
        bits = declared.bits
        middle = 2 ** (bits - 1)
        zero: Tensor | None
        if declared.method == "awq":  # Its tensors are [inputs, outputs].
            zero = _unpack_awq(self._needed(module, "qzeros"))
            return _affine(_unpack_awq(words).T, self._needed(module, "scales").T, zero.T)
        if declared.method == "gptq":  # So are these.
            levels = _unpack(words.T, bits) - middle
            scale = self._needed(module, "scales").T
            zero = None
        else:
            num_rows, num_columns = self._needed(module, "weight_shape").tolist()
            levels = _unpack(words, bits)[:, :num_columns] - middle
            scale = self._needed(module, *_SCALES)
            zero = self._beside(module, "weight_zero_point")
            if zero is not None:
                zero = _unpack(zero.T, bits).T[:num_rows] - middle
        groups = self._beside(module, "g_idx", "weight_g_idx")  # Of each column, if not in order.
        if groups is not None:
            scale = scale[:, groups]
            zero = None if zero is None else zero[:, groups]
        return _affine(levels, scale, zero, declared.block)


def _before_packing(name: str) -> str:
    module, dot, last = name.rpartition(".")
    return f"{module}{dot}weight" if last in _PACKED else name


def _is_quantised(stored: Tensor) -> bool:
    return stored.ndim > 1 and stored.element_size() == 1 and stored.dtype != torch.bool


def _unpack(words: Tensor, bits: int) -> Tensor:
    """`[rows, words]` of int32 to `[rows, columns]`, the lowest bits first."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return (words[:, :, None] >> shifts).bitwise_and_(2**bits - 1).flatten(1)


def _unpack_awq(words: Tensor) -> Tensor:
    return _unpack(words, 4).unflatten(1, (-1, 8))[:, :, _AWQ_PLACES].flatten(1)


def _affine(
    levels: Tensor, scale: Tensor, zero: Tensor | None, block: tuple[int, int] | None = None
) -> Tensor:
    weight = levels.to(torch.float32, memory_format=torch.contiguous_format)
    if zero is not None:
        weight -= _spread(zero, weight.shape, block)
    return weight.mul_(_spread(scale, weight.shape, block))


def _spread(values: Tensor, shape: torch.Size, block: tuple[int, int] | None) -> Tensor:
    """From one value for the matrix, or for each row, group or block, to one for each element."""
    if len(shape) != 2 or values.ndim > 2:
        raise ValueError("it is not one matrix")
    values = values.float().reshape(len(values) if values.ndim else 1, -1)
    for axis, (length, count) in enumerate(zip(shape, values.shape, strict=True)):
        if count == 1:
            continue
        size = length // count if block is None else block[axis]
        if not size or math.ceil(length / size) != count or (block is None and length % count):
            raise ValueError(f"{count} scales do not fit a length of {length}")
        values = values.repeat_interleave(size, dim=axis).narrow(axis, 0, length)
    return values
