"""GELU's tanh form in one pass."""

from torch import Tensor, nn

from vllm_toy.integration.towers.patches import recast
from vllm_toy.ops import native


class TanhGelu(nn.GELU):
    """Torch's takes several times as long on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return native.tanh_gelu(x) if native.accepts(x) else super().forward(x)


def replace_gelus(tower: nn.Module) -> None:
    for module in tower.modules():
        if type(module) is nn.GELU and module.approximate == "tanh":
            recast(module, TanhGelu)
