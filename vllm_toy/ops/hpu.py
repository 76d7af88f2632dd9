"""The Gaudi back end. An HPU has no complex dtypes and no float64."""

import torch

from vllm_toy.errors import UnsupportedError
from vllm_toy.ops import portable
from vllm_toy.settings import fp32_softmax_vision

DESCRIPTION = "one FusedSDPA call per image, real-valued RoPE"


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    return portable.rotate(query, cos_sin, interleaved), portable.rotate(key, cos_sin, interleaved)


def _fused_sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
) -> torch.Tensor:
    try:
        from habana_frameworks.torch.hpex.kernels import FusedSDPA
    except ImportError as error:
        raise UnsupportedError(f"the HPU back end needs Habana's PyTorch bridge: {error}") from None
    # The mode is a string, and "fp32" is accepted for bfloat16 inputs alone.
    mode = "fp32" if fp32_softmax_vision() and query.dtype == torch.bfloat16 else "None"
    # Positional, and only the eight arguments that every known release takes:
    # query, key, value, mask, dropout, is_causal, scale, softmax mode.
    return FusedSDPA.apply(query, key, value, None, 0.0, False, scale, mode)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    seq_lens: list[int],
    scale: float | None,
) -> torch.Tensor:
    return portable.per_image(_fused_sdpa, query, key, value, seq_lens, scale)
