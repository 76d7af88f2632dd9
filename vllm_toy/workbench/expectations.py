"""Finds the layers of a run that mix tokens by other means than the attention that we can see.

A name gives most of them away. The rest are blocks of a stack whose other blocks hold attention.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn

from vllm_toy.workbench.graph import Node

_MIXER_NAME = re.compile(
    r"(Attention|Attn|Mixer|Mamba|MambaLayer|DeltaNet|ShortConv|ShortConvolution"
    r"|RecurrentBlock|FourierTransform)\d*$"
)
_SOURCES = ("input", "parameter", "buffer")


class UnseenLayer(NamedTuple):
    module: str
    reason: str


def _lineage(path: str) -> Iterator[str]:
    """The module and those that hold it, without the model itself."""
    while path:
        yield path
        path = path.rpartition(".")[0]


def _with_ancestors(paths: Iterable[str]) -> set[str]:
    return {ancestor for path in paths for ancestor in _lineage(path)}


def modules_that_ran(nodes: Iterable[Node]) -> list[str]:
    """In the order in which they began."""
    innermost = dict.fromkeys(node.module for node in nodes if node.op not in _SOURCES)
    outside_in = (path for module in innermost for path in reversed(list(_lineage(module))))
    return list(dict.fromkeys(outside_in))


def unseen_layers(model: nn.Module, ran: list[str], attending: set[str]) -> list[UnseenLayer]:
    """`ran` and `attending` are paths: of all that ran, and of where attention was found."""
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
    holding_attention = _with_ancestors(attending)
    mixers: set[str] = set()
    for path, module in running.items():
        is_mixer = isinstance(module, nn.RNNBase) or _MIXER_NAME.search(type(module).__name__)
        is_part = any(ancestor in mixers or ancestor in attending for ancestor in _lineage(path))
        if is_mixer and not is_part and path not in holding_attention:
            mixers.add(path)
    return mixers


def _bare_blocks(running: dict[str, nn.Module], accounted: set[str]) -> set[str]:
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
