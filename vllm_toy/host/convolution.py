"""Patch embeddings in float32, on a CPU that would have to emulate the model's dtype."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.conv import Conv2dLayer, Conv3dLayer

from vllm_toy.integration.patching import require
from vllm_toy.ops.cpu import compute_dtype


def _in_float32(layer: Any, x: Tensor) -> Tensor:
    convolve = torch.conv2d if x.ndim == 4 else torch.conv3d
    bias = None if layer.bias is None else layer.bias.float()
    geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
    return convolve(x.float(), layer.weight.float(), bias, *geometry).to(x.dtype)


def widen_convolutions(model: nn.Module) -> None:
    layers: list[Any] = [m for m in model.modules() if type(m) in (Conv2dLayer, Conv3dLayer)]
    for layer in layers:
        if compute_dtype(layer.weight.dtype) != layer.weight.dtype:
            require(layer, "_forward_method")
            layer._forward_method = functools.partial(_in_float32, layer)
