import torch


class FusedRMSNorm:
    @staticmethod
    def apply(x, gamma, eps, /):
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (wide * scale * gamma).to(x.dtype)
