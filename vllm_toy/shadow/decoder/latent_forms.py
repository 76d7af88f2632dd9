"""The two ways to compute latent attention. They give one result, and round different things.

Each turns the latent's history into per-head operands for the ordinary check. They are computed in
float64, and then rounded as the kernel of that form would round them.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.integration.caches import KV
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.precision import of_dtype


class ExpandedForm:
    """The latent is projected up to each head's K and V, which are rounded."""

    def __init__(self, up_projection: Tensor, value_size: int, dtype: torch.dtype) -> None:
        """`up_projection` is `[H, K's unrotated channels and then V's, rank]`."""
        self._dtype = dtype  # Of the operands.
        weights = up_projection.double()
        self._to_key = weights[:, :-value_size]
        self._to_value = weights[:, -value_size:]
        self._rank = weights.shape[-1]
        # A float32 sum over the latent's channels, in roundings of the model's dtype.
        accumulator = of_dtype(torch.float32).roundoff / of_dtype(up_projection.dtype).roundoff
        self._from_sums = accumulator * self._rank**0.5

    def query(self, query: Tensor) -> Tensor:
        """`query` is `[L, H, unrotated and then rotary channels]`."""
        return query

    def history(self, received: KV) -> KV:
        """`received` holds the latent, `[S, 1, rank]`, and the rotary key, `[S, 1, R]`."""
        latent = received.key[:, 0].double()
        rotary = received.value.double().expand(-1, len(self._to_key), -1)
        key = torch.cat([self._unrotated_key(latent), rotary], dim=-1)
        value = torch.einsum("sc,hdc->shd", latent, self._to_value)
        return KV(key.to(self._dtype), value.to(self._dtype))

    def output_roundings(self, query: Tensor, received: KV, spec: AttentionSpec) -> float:
        return math.hypot(1, self._from_sums)

    def _unrotated_key(self, latent: Tensor) -> Tensor:
        return torch.einsum("sc,hdc->shd", latent, self._to_key)


class AbsorbedForm(ExpandedForm):
    """The query is projected into the latent space and rounded. So is the mean of the latents."""

    def query(self, query: Tensor) -> Tensor:
        width = self._to_key.shape[1]
        projected = torch.einsum("lhd,hdc->lhc", query[..., :width].double(), self._to_key)
        return torch.cat([projected, query[..., width:].double()], dim=-1).to(self._dtype)

    def output_roundings(self, query: Tensor, received: KV, spec: AttentionSpec) -> float:
        """The mean's rounding passes through the up-projection, which may cancel the mean itself.

        So it is measured against the output, in the row where it weighs most.
        """
        mean = self._mean_latent(query, received, spec)
        size = vector_norm(torch.einsum("lhc,hdc->lhd", mean, self._to_value), dim=-1)
        noise = vector_norm(mean * vector_norm(self._to_value, dim=1), dim=-1)
        gain = float((noise / size).nan_to_num(nan=0, posinf=0).max())
        return math.hypot(1, gain, gain * self._from_sums)

    def _unrotated_key(self, latent: Tensor) -> Tensor:
        return latent[:, None].expand(-1, len(self._to_key), -1)

    def _mean_latent(self, query: Tensor, received: KV, spec: AttentionSpec) -> Tensor:
        """`[L, H, rank]`."""
        assert isinstance(spec.query_offset, int)
        assert spec.scale is not None
        entries = torch.cat([received.key, received.value], dim=-1)[:, 0].double()
        logits = self.query(query).double() @ entries.T * spec.scale
        positions = spec.query_offset + torch.arange(len(query))
        is_ahead = torch.arange(len(entries)) > positions[:, None, None]
        weights = logits.masked_fill_(is_ahead, -torch.inf).softmax(dim=-1)
        return weights @ entries[:, : self._rank]
