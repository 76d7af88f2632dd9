"""Judges a user's own attention function on the inputs of one of the model's calls."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.oracle.attention.check import examine
from vllm_toy.oracle.attention.problem import Problem, Tensors
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Finding
from vllm_toy.workbench.masks import visible_keys


def _whole_mask(problem: Problem) -> Tensor:
    """All masking in one tensor: boolean, unless there is a bias, which that cannot hold."""
    visible = visible_keys(problem)
    given = problem.attn_mask
    if isinstance(given, Tensor) and given.is_floating_point() and given[visible].any():
        return given.where(visible, -torch.inf)
    return visible


def _parameter_names(function: Callable[..., object]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # Torch's own SDPA has no signature.
        return ["attn_mask", "scale"]


@dataclass(frozen=True)
class CustomAttention:
    function: Callable[..., object]
    as_numpy: bool

    def judge(self, problem: Problem) -> Finding:
        """It gets `[B, H, L, D]` tensors with one KV head per query head."""
        key = problem.key[:, problem.kv_heads]
        value = problem.value[:, problem.kv_heads]
        spec = AttentionSpec(
            attn_mask=_whole_mask(problem),
            scale=problem.scale,
            softcap=problem.softcap,
            sinks=problem.sinks,
        )
        inputs = [self._copy(x) for x in (problem.query, key, value)]
        output = self.function(*inputs, **self._keywords(spec))
        return examine(Tensors(problem.query, key, value, output), spec)

    def _keywords(self, spec: AttentionSpec) -> dict[str, object]:
        """Those that the function names."""
        offered = {
            "attn_mask": spec.attn_mask,
            "mask": spec.attn_mask,
            "attention_mask": spec.attn_mask,
            "scale": spec.scale,
            "softcap": spec.softcap,
            "sinks": spec.sinks,
        }
        named = _parameter_names(self.function)
        return {name: self._copy(value) for name, value in offered.items() if name in named}

    def _copy(self, value: object) -> object:
        """The function may write into its arguments."""
        if not isinstance(value, Tensor):
            return value
        if not self.as_numpy:
            return value.clone()
        tensor = value.float() if value.dtype == torch.bfloat16 else value  # NumPy has none.
        return tensor.cpu().numpy().copy()
