"""The frequency of each pair of channels, under each way of stretching a context."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.rope.spec import RopeSpec


class ScalingParameters(NamedTuple):
    """The numbers that a diagnosis fits. Each is a scalar, or `[G, 1]` for G guesses at once."""

    theta: Tensor
    factor: Tensor
    original_length: Tensor

    @classmethod
    def of(cls, spec: RopeSpec) -> "ScalingParameters":
        values = (spec.theta, spec.factor, spec.original_length)
        return cls(*torch.tensor(values, dtype=torch.float64))


def _scaled_frequencies(spec: RopeSpec, width: int, parameters: ScalingParameters) -> Tensor:
    """Radians per position, `[..., pairs]`, for `width` rotated channels."""
    plain = _plain(spec, width, parameters.theta)
    match spec.scaling:
        case "linear":
            return plain / parameters.factor
        case "dynamic":
            excess = (spec.length / parameters.original_length - 1).clamp(min=0)
            # A larger theta: the slowest pair is slowed down in full, and the fastest not at all.
            share = torch.linspace(0, 1, width // 2, dtype=torch.float64)
            return plain / (1 + parameters.factor * excess) ** share
        case "llama3":
            turns = parameters.original_length * plain / math.tau
            kept = (turns - spec.slow_turns) / (spec.fast_turns - spec.slow_turns)
            return _blend(plain, parameters.factor, slowed=1 - kept)
        case "yarn":
            return _blend(plain, parameters.factor, slowed=_yarn_ramp(spec, width, parameters))
        case "longrope":
            return plain / _longrope_factors(spec, width)
    return plain


def _attention_factor(spec: RopeSpec) -> float:
    if spec.uses_long_factors and spec.long_attention_factor is not None:
        return spec.long_attention_factor
    return spec.attention_factor


def _plain(spec: RopeSpec, width: int, theta: Tensor) -> Tensor:
    if spec.inv_freq is not None:
        return torch.tensor(spec.inv_freq, dtype=torch.float64)
    return theta ** -(torch.arange(0, width, 2).double() / width)


def _blend(plain: Tensor, factor: Tensor, slowed: Tensor) -> Tensor:
    share = slowed.clamp(0, 1)
    return plain * (1 - share + share / factor)


def _yarn_ramp(spec: RopeSpec, width: int, parameters: ScalingParameters) -> Tensor:
    """Unlike Llama 3's, it is linear in the number of the pair."""

    def pair_that_makes(turns: float) -> Tensor:
        return (
            width
            / 2
            * (parameters.original_length / (math.tau * turns)).log()
            / parameters.theta.log()
        )

    first = pair_that_makes(spec.fast_turns)
    last = pair_that_makes(spec.slow_turns)
    if spec.truncate:
        first = first.floor()
        last = last.ceil()
    first = first.clamp(min=0)
    span = last.clamp(max=width - 1) - first
    return (torch.arange(width // 2) - first) / span.where(span != 0, 1e-3)


def _longrope_factors(spec: RopeSpec, width: int) -> Tensor:
    name = "long_factor" if spec.uses_long_factors else "short_factor"
    factors = getattr(spec, name)
    if len(factors) != width // 2:
        raise InputError(f"{name} has {len(factors)} entries, for {width // 2} pairs of channels")
    return torch.tensor(factors, dtype=torch.float64)
