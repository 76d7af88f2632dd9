"""Puts our code in the place of vLLM's, in a model that has been loaded."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor, nn
from vllm.model_executor.layers.attention import MMEncoderAttention

from vllm_toy.integration.patching import require

Ours = TypeVar("Ours", bound=nn.Module)


def recast(module: nn.Module, kind: type[Ours]) -> Ours:
    """Make `module` an instance of `kind`, in place. It keeps its parameters and children."""
    module.__class__ = kind
    return cast(Ours, module)


def reroute_encoder_attention(model: nn.Module, attend: Callable[..., Tensor]) -> int:
    """Make each plain `MMEncoderAttention` call `attend(layer, ...)`, and return their number."""
    layers: list[Any] = [module for module in model.modules() if type(module) is MMEncoderAttention]
    for layer in layers:
        require(layer, "_forward_method")
        layer._forward_method = functools.partial(attend, layer)
    return len(layers)
