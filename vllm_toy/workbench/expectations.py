"""Compares the attention that was found in a run with what the model's modules lead one to expect.

The oracle judges a call by its own arguments. That misses a call that was given the wrong mask, and
a layer in which no call was found.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.attention.visibility import HIDING_BIAS
from vllm_toy.workbench.graph import Node

_MIXER_NAME = re.compile(
    r"(Attention|Attn|Mixer|Mamba|MambaLayer|DeltaNet|ShortConv|ShortConvolution"
    r"|RecurrentBlock|FourierTransform)\d*$"
)
_SOURCES = ("input", "parameter", "buffer")


@dataclass(frozen=True)
class DeclaredAttention:
    """What a module's attributes and config say about its attention."""

    is_causal: bool = False
    window: int | None = None  # A call has it only as part of its mask.
    has_softcap: bool = False

    @classmethod
    def by(cls, module: nn.Module | None) -> "DeclaredAttention":
        return cls(
            is_causal=getattr(module, "is_causal", False) is True,
            window=_window(module),
            has_softcap=bool(getattr(module, "attn_logit_softcapping", None)),
        )


def _window(module: nn.Module | None) -> int | None:
    config = getattr(module, "config", None)
    layer_types = getattr(config, "layer_types", None)
    index = getattr(module, "layer_idx", None)
    if layer_types and index in range(len(layer_types)) and "sliding" not in layer_types[index]:
        return None
    window = getattr(module, "sliding_window", getattr(config, "sliding_window", None))
    return window if isinstance(window, int) and window > 0 else None


def call_warnings(
    problem: Problem, padding: Tensor | None, declared: DeclaredAttention
) -> tuple[str, ...]:
    """Say where a call's mask or softcap contradicts its layer or the padding.

    `padding` is the model's `attention_mask`, `[B, S]`.
    """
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
    if declared.has_softcap and problem.softcap is None:
        warnings.append(
            "The layer has a softcap, and this call applies none; eager attention would."
        )
    return tuple(warnings)


def visible_keys(problem: Problem) -> Tensor:
    """Which keys each query sees, as booleans that broadcast to `[B, H, L, S]`."""
    mask = problem.attn_mask
    if not isinstance(mask, Tensor):
        shape = (1, 1, problem.num_rows, problem.num_keys)
        visible = torch.ones(shape, dtype=torch.bool, device=problem.query.device)
    elif mask.dtype == torch.bool:
        visible = mask
    else:
        visible = mask > HIDING_BIAS
    return visible.tril() if problem.is_causal else visible


class UnseenLayer(NamedTuple):
    """A layer that mixes tokens, but not by attention that the workbench can see."""

    module: str
    reason: str


def modules_that_ran(nodes: Iterable[Node]) -> list[str]:
    """The paths of the modules that ran, in the order in which they began."""
    innermost = dict.fromkeys(node.module for node in nodes if node.op not in _SOURCES)
    outside_in = (path for module in innermost for path in reversed(list(_lineage(module))))
    return list(dict.fromkeys(outside_in))


def unseen_layers(model: nn.Module, ran: list[str], attending: set[str]) -> list[UnseenLayer]:
    """Find the layers that mix tokens without an attention call.

    `ran` are the paths of all modules that ran, and `attending` those in which a call was found.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    running = {path: modules[path] for path in ran if path in modules}
    mixers = _named_mixers(running, attending)
    blocks = _bare_blocks({"": model, **running}, _with_ancestors(attending | mixers))
    unseen = mixers | blocks
    return [
        UnseenLayer(path, f"no softmax attention was found in {type(module).__name__}")
        for path, module in running.items()
        if path in unseen
    ]


def _named_mixers(running: dict[str, nn.Module], attending: set[str]) -> set[str]:
    """The outermost modules whose class is named like a mixer, and that hold no attention."""
    holding_attention = _with_ancestors(attending)
    mixers: set[str] = set()
    for path, module in running.items():
        is_mixer = isinstance(module, nn.RNNBase) or _MIXER_NAME.search(type(module).__name__)
        is_part = any(ancestor in mixers or ancestor in attending for ancestor in _lineage(path))
        if is_mixer and not is_part and path not in holding_attention:
            mixers.add(path)
    return mixers


def _bare_blocks(running: dict[str, nn.Module], accounted: set[str]) -> set[str]:
    """The blocks with no attention or mixer, in a stack whose other blocks have one."""
    bare = set()
    for path, stack in running.items():
        is_list = isinstance(stack, nn.ModuleList)
        outer = [running.get(ancestor) for ancestor in _lineage(path.rpartition(".")[0])]
        # A list within a block holds that block's steps.
        is_nested = any(isinstance(module, nn.ModuleList) for module in outer)
        if is_nested or not (is_list or isinstance(stack, nn.Sequential)):
            continue
        prefix = f"{path}." if path else ""
        blocks = {prefix + name: block for name, block in stack.named_children()}
        kinds = {type(block) for name, block in blocks.items() if name in accounted}
        for name, block in blocks.items():
            is_layer = type(block) in kinds or (is_list and any(True for _ in block.children()))
            if kinds and is_layer and name in running and name not in accounted:
                bare.add(name)
    return bare


def _with_ancestors(paths: Iterable[str]) -> set[str]:
    return {ancestor for path in paths for ancestor in _lineage(path)}


def _lineage(path: str) -> Iterator[str]:
    """A module's path and those of its ancestors, without the model itself."""
    while path:
        yield path
        path = path.rpartition(".")[0]
