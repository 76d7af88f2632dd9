"""Makes attention one op on the device, as it is on a card: opaque, and free to read its mask."""

import torch

from habana_frameworks.torch.hpex import kernels

_NAME = "gaudi_bed::fused_sdpa"
_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, bool is_causal, float? scale, "
    "Tensor? valid_seq_len, bool allow_blind_rows) -> Tensor"
)


def _compute(*arguments):
    return kernels.attend(*arguments).contiguous()


def _trace(q, k, v, *rest):
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def register():
    torch.library.define(_NAME, _SCHEMA)
    torch.library.impl(_NAME, "cpu", _compute)  # The device falls back to it.
    torch.library.register_fake(_NAME, _trace)
