"""What a checkpoint declares of its quantisation. Only schemes that we can undo get through."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from transformers import PreTrainedConfig

from vllm_toy.reference.source import NoReference

FLOAT8 = "float8_e4m3fn"
_ONLINE_FLOAT8 = ("fp8", "inc")  # An engine applies these to any checkpoint.
_PLAIN_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "dense")


@dataclass(frozen=True)
class Quantisation:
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


class _Numbers(msgspec.Struct, frozen=True):
    type: str = "int"
    num_bits: int = 8
    block_structure: tuple[int, int] | None = None

    def __str__(self) -> str:
        return f"{self.type}{self.num_bits}"


class _Group(msgspec.Struct):
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    output_activations: _Numbers | None = None


class _CompressedTensors(msgspec.Struct):
    format: str
    config_groups: dict[str, _Group]
    kv_cache_scheme: _Numbers | None = None
    sparsity_config: dict | None = None
    transform_config: dict | None = None


def quantisation_of(config: PreTrainedConfig) -> Quantisation | None:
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
    weight = next(iter(weights), None) or _Numbers()
    _refuse_any(method, {f"{weight} weights": str(weight) not in ("float8", "int8", "int4")})
    return Quantisation(
        method,
        weight.num_bits,
        weight.block_structure,
        activations=FLOAT8 if inputs else None,
        kv_cache=FLOAT8 if cache else None,
    )


_READERS = {"fp8": _fp8, "gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}
