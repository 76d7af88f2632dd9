"""Which keys an attention call lets each query see, and what looks wrong about that."""

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact.visibility import HIDING_BIAS
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.workbench.declared import Declared


def visible_keys(problem: Problem) -> Tensor:
    """Boolean, and broadcasts to `[B, H, L, S]`."""
    mask = problem.attn_mask
    if not isinstance(mask, Tensor):
        shape = (1, 1, problem.num_rows, problem.num_keys)
        visible = torch.ones(shape, dtype=torch.bool, device=problem.query.device)
    elif mask.dtype == torch.bool:
        visible = mask
    else:
        visible = mask > HIDING_BIAS
    return visible.tril() if problem.is_causal else visible


def mask_warnings(problem: Problem, padding: Tensor | None, declared: Declared) -> tuple[str, ...]:
    """`padding` is the model's `attention_mask`."""
    warnings = []
    visible = visible_keys(problem)
    if padding is not None and problem.attn_mask is not None and visible.all():
        warnings.append("A mask was given, but it hides nothing.")
    if padding is not None and padding.shape == (len(problem.query), problem.num_keys):
        is_real = padding.to(visible.device) != 0  # [B, S]
        if problem.num_rows <= problem.num_keys:
            # What padding itself attends to does not matter.
            visible = visible & is_real[:, None, -problem.num_rows :, None]
        if (visible & ~is_real[:, None, None]).any():
            warnings.append("Padded keys get weight.")
    num_earlier_keys = problem.num_keys - problem.num_rows
    if declared.is_causal and visible.triu(num_earlier_keys + 1).any():
        warnings.append("Future keys get weight, though the layer is causal.")
    window = declared.window
    if declared.is_causal and window and visible.tril(num_earlier_keys - window).any():
        warnings.append(f"Keys outside the layer's window of {window} get weight.")
    return tuple(warnings)
