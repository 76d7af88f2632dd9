import pytest
import torch

from tests.support.modules import vllm_context
from vllm_toy.host import layers


@pytest.mark.parametrize(
    ("kind", "shape"), [("Conv2dLayer", (2, 3, 8, 12)), ("Conv3dLayer", (5, 3, 4, 4, 4))]
)
def test_a_widened_patch_embedding_rounds_once(monkeypatch, kind, shape):
    monkeypatch.setattr(layers, "compute_dtype", lambda dtype: torch.float32)
    with vllm_context(), torch.no_grad():
        layer = getattr(layers, kind)(3, 16, kernel_size=4, stride=4).bfloat16()
        for weight in layer.parameters():
            weight.normal_()
        x = torch.randn(shape).bfloat16()
        layers.widen_convolutions(layer)
        got = layer(x)
        exact = layer.double().forward_native(x.double())
    assert layer._forward_method.func is layers._in_float32
    torch.testing.assert_close(got.double(), exact, rtol=2**-8, atol=1e-5)
