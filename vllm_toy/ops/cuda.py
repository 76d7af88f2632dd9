"""The CUDA back end. Torch's fused attention kernels keep the softmax in float32."""

import torch

from vllm_toy.ops import portable

DESCRIPTION = "one fused SDPA call per image, real-valued RoPE"


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    return portable.rotate(query, cos_sin, interleaved), portable.rotate(key, cos_sin, interleaved)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    seq_lens: list[int],
    scale: float | None,
) -> torch.Tensor:
    return portable.per_image(portable.sdpa, query, key, value, seq_lens, scale)
