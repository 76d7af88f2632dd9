"""Reads what a checkpoint declares of its quantisation, and dequantises its weights.

A scheme that we cannot undo or imitate raises `NoReference`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from vllm_toy.errors import is_out_of_memory
from vllm_toy.reference.source import NoReference, first_line

FLOAT8 = "float8_e4m3fn"
_ONLINE_FLOAT8 = ("fp8", "inc")  # An engine applies these to any checkpoint.
_PLAIN_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "dense")
# The last part of the names of a quantised layer's tensors.
_PACKED = ("qweight", "weight_packed")
_SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight")  # All three multiply.
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where a word holds each of its eight columns.

Tensors = Mapping[str, Tensor]  # A checkpoint's, as they are stored.


@dataclass(frozen=True)
class Quantisation:
    """A checkpoint's `quantization_config`, in the same terms for every method."""

    method: str
    bits: int = 8  # Of a packed weight.
    block: tuple[int, int] | None = None  # The rows and columns that share a scale.
    activations: str | None = None  # The format of linear layers' inputs, if it is float8.
    kv_cache: str | None = None  # If it is float8.


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[int, int] | None = None


class _Gptq(msgspec.Struct):
    bits: int
    sym: bool = True
    dynamic: dict | None = None
    checkpoint_format: str = "gptq"


class _Awq(msgspec.Struct):
    bits: int
    version: str = "gemm"


class _NumberFormat(msgspec.Struct, frozen=True):
    type: str = "int"
    num_bits: int = 8
    block_structure: tuple[int, int] | None = None

    def __str__(self) -> str:
        return f"{self.type}{self.num_bits}"


class _ConfigGroup(msgspec.Struct):
    weights: _NumberFormat | None = None
    input_activations: _NumberFormat | None = None
    output_activations: _NumberFormat | None = None


class _CompressedTensors(msgspec.Struct):
    format: str
    config_groups: dict[str, _ConfigGroup]
    kv_cache_scheme: _NumberFormat | None = None
    sparsity_config: dict | None = None
    transform_config: dict | None = None


def quantisation_of(config: PreTrainedConfig) -> Quantisation | None:
    """What a configuration declares, or None if its weights are not quantised."""
    of_text = getattr(config.get_text_config(), "quantization_config", None)
    declared = getattr(config, "quantization_config", None) or of_text
    if not declared:
        return None
    method = str(declared.get("quant_method")).lower()
    if method not in _READERS:
        raise NoReference(f"its weights are quantised by {method}, which we cannot undo")
    try:
        return _READERS[method](declared)
    except msgspec.ValidationError as error:
        raise NoReference(f"we cannot read its settings for {method} ({error})") from None


def linear_format(declared: Quantisation | None, engines_method: str | None) -> str | None:
    """The float8 format that linear layers round their operands to, if any."""
    if engines_method in _ONLINE_FLOAT8:
        return FLOAT8
    if declared is not None:  # An engine has several names for one format, after its kernels.
        return declared.activations
    if engines_method is not None:
        raise NoReference(f"it is quantised by {engines_method}, which we cannot imitate")
    return None


def _refuse_any(method: str, features: Mapping[str, object]) -> None:
    for feature, is_present in features.items():
        if is_present:
            raise NoReference(
                f"it is quantised by {method} with {feature}, which we cannot imitate"
            )


def _fp8(declared: Mapping[str, object]) -> Quantisation:
    block = msgspec.convert(declared, _Fp8).weight_block_size
    return Quantisation("fp8", block=block, activations=FLOAT8)


def _gptq(declared: Mapping[str, object]) -> Quantisation:
    gptq = msgspec.convert(declared, _Gptq)
    unknown = {
        f"{gptq.bits} bits": gptq.bits not in (4, 8),
        "zero points": not gptq.sym,
        "settings by module": gptq.dynamic,
        f"the {gptq.checkpoint_format} layout": gptq.checkpoint_format not in ("gptq", "gptq_v2"),
    }
    _refuse_any("gptq", unknown)
    return Quantisation("gptq", gptq.bits)


def _awq(declared: Mapping[str, object]) -> Quantisation:
    awq = msgspec.convert(declared, _Awq)
    unknown = {
        f"{awq.bits} bits": awq.bits != 4,
        f"the {awq.version} layout": awq.version.lower() != "gemm",
    }
    _refuse_any("awq", unknown)
    return Quantisation("awq", awq.bits)


def _compressed_tensors(declared: Mapping[str, object]) -> Quantisation:
    method = "compressed-tensors"
    stated = msgspec.convert(declared, _CompressedTensors)
    groups = stated.config_groups.values()
    weights = {group.weights for group in groups}
    inputs = {str(group.input_activations) for group in groups if group.input_activations}
    cache = stated.kv_cache_scheme
    unknown = {
        f"the {stated.format} format": stated.format not in _PLAIN_FORMATS,
        "sparse storage": (stated.sparsity_config or {}).get("format", "dense") != "dense",
        "transforms": stated.transform_config,
        "several formats of weights": len(weights) > 1,
        "quantised outputs": any(group.output_activations for group in groups),
        f"{' and '.join(sorted(inputs))} activations": inputs - {"float8"},
        f"a KV cache of {cache}": cache and str(cache) != "float8",
    }
    _refuse_any(method, unknown)
    weight = next(iter(weights), None) or _NumberFormat()
    _refuse_any(method, {f"{weight} weights": str(weight) not in ("float8", "int8", "int4")})
    return Quantisation(
        method,
        weight.num_bits,
        weight.block_structure,
        activations=FLOAT8 if inputs else None,
        kv_cache=FLOAT8 if cache else None,
    )


_READERS = {"fp8": _fp8, "gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}


def unpacked_name(stored_name: str) -> str:
    """The name that a packed weight had before it was quantised. Any other stays as it is."""
    module, dot, last = stored_name.rpartition(".")
    return f"{module}{dot}weight" if last in _PACKED else stored_name


def dequantise(
    tensors: Tensors, name: str, declared: Quantisation | None, device: torch.device | str = "cpu"
) -> Tensor:
    """Read a quantised weight as float32 `[outputs, inputs]`, and any other tensor as stored.

    It is sent to `device` first, and widened there.
    """
    as_stored = tensors.get(name)  # A packed weight is stored under another name.
    if as_stored is not None and not _is_quantised(as_stored):
        return as_stored.to(device)
    if declared is None:
        raise NoReference(f"{name} is quantised, and its configuration does not say how")
    layer = _QuantisedLayer(tensors, name.removesuffix(".weight"), device)
    try:
        if as_stored is None:
            return _from_packed(layer, declared)
        return _from_bytes(layer, as_stored.to(device), declared)
    except (RuntimeError, ValueError, IndexError) as error:  # Shapes that do not fit.
        if is_out_of_memory(error):
            raise
        raise NoReference(f"we cannot dequantise {name}: {first_line(error)}") from None


def input_limit(tensors: Tensors, name: str) -> float | None:
    """The size at which the float8 inputs of a weight saturate, if their scale is fixed."""
    scale = _QuantisedLayer(tensors, name.removesuffix(".weight")).find(*_INPUT_SCALES)
    if scale is None:
        return None
    return float(scale.float().max()) * torch.finfo(torch.float8_e4m3fn).max


@dataclass(frozen=True)
class _QuantisedLayer:
    """The stored tensors of one linear layer. Each library has its own names for them."""

    tensors: Tensors
    path: str
    device: torch.device | str = "cpu"

    def find(self, *names: str) -> Tensor | None:
        paths = (f"{self.path}.{name}" for name in names)
        return next((self.tensors[x].to(self.device) for x in paths if x in self.tensors), None)

    def require(self, *names: str) -> Tensor:
        found = self.find(*names)
        if found is None:
            raise ValueError(f"it has no {names[0]}")
        return found


def _from_bytes(layer: _QuantisedLayer, levels: Tensor, declared: Quantisation) -> Tensor:
    """Dequantise a weight that is stored as float8 or int8, `[outputs, inputs]`."""
    scale = layer.require(*_SCALES)
    if levels.dtype not in (torch.float8_e4m3fn, torch.int8) or not scale.is_floating_point():
        raise ValueError(f"it is {levels.dtype}, with scales of {scale.dtype}")
    return _affine(levels, scale, layer.find("weight_zero_point"), declared.block)


def _from_packed(layer: _QuantisedLayer, declared: Quantisation) -> Tensor:
    """Dequantise a weight whose levels are packed into int32 words."""
    words = layer.require(*_PACKED)
    bits = declared.bits
    middle = 2 ** (bits - 1)
    zero: Tensor | None
    # AWQ and GPTQ store their tensors as [inputs, outputs].
    if declared.method == "awq":
        zero = _unpack_awq(layer.require("qzeros"))
        return _affine(_unpack_awq(words).T, layer.require("scales").T, zero.T)
    if declared.method == "gptq":
        levels = _unpack(words.T, bits) - middle
        scale = layer.require("scales").T
        zero = None
    else:
        num_rows, num_columns = layer.require("weight_shape").tolist()
        levels = _unpack(words, bits)[:, :num_columns] - middle
        scale = layer.require(*_SCALES)
        zero = layer.find("weight_zero_point")
        if zero is not None:
            zero = _unpack(zero.T, bits).T[:num_rows] - middle
    groups = layer.find("g_idx", "weight_g_idx")  # Each column's group, if they are not in order.
    if groups is not None:
        scale = scale[:, groups]
        zero = None if zero is None else zero[:, groups]
    return _affine(levels, scale, zero, declared.block)


def _is_quantised(stored: Tensor) -> bool:
    return stored.ndim > 1 and stored.element_size() == 1 and stored.dtype != torch.bool


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unpack `[rows, words]` of int32 to `[rows, columns]`, the lowest bits first."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return (words[:, :, None] >> shifts).bitwise_and_(2**bits - 1).flatten(1)


def _unpack_awq(words: Tensor) -> Tensor:
    return _unpack(words, 4).unflatten(1, (-1, 8))[:, :, _AWQ_PLACES].flatten(1)


def _affine(
    levels: Tensor, scale: Tensor, zero: Tensor | None, block: tuple[int, int] | None = None
) -> Tensor:
    """`(levels - zero) * scale`, in float32."""
    weight = levels.to(torch.float32, memory_format=torch.contiguous_format)
    if zero is not None:
        weight -= _spread(zero, weight.shape, block)
    return weight.mul_(_spread(scale, weight.shape, block))


def _spread(values: Tensor, shape: torch.Size, block: tuple[int, int] | None) -> Tensor:
    """Repeat one value per matrix, row, group or block, so that it broadcasts to `shape`."""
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
