"""The back end for multi-head latent attention (MLA).

Prefill and decode both take the absorbed form: vLLM projects the queries into the latent space,
where all heads share one cached key, whose leading part is also the value.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata, MLAAttentionImpl

from vllm_toy.host import paged
from vllm_toy.host.attention import HostAttentionBackend, HostMetadata, HostMetadataBuilder


@dataclass(kw_only=True)
class LatentMetadata(HostMetadata):
    # vLLM's layer sends the tokens that count as decodes to `forward_mqa`. Here, all do.
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0

    @property
    def decode(self) -> HostMetadata:
        return self


class LatentMetadataBuilder(HostMetadataBuilder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> LatentMetadata:
        common = common_attn_metadata
        return LatentMetadata(
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            num_actual_tokens=common.num_actual_tokens,
            num_decode_tokens=common.num_actual_tokens,
            num_decodes=common.num_reqs,
        )


class LatentAttention(MLAAttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        sliding_window: int | None,
        kv_lora_rank: int,
        **_: Any,
    ) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.sliding_window = sliding_window
        self.kv_lora_rank = kv_lora_rank

    def do_kv_cache_update(
        self, latent: Tensor, rotary_key: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *_: Any
    ) -> None:
        """`latent` is `[tokens, rank]` and `rotary_key` is `[tokens, 1, R]`."""
        paged.write(kv_cache[:, None], latent[:, None], rotary_key, slot_mapping)

    def forward_mqa(
        self, q: tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: HostMetadata, layer: Any
    ) -> tuple[Tensor, None]:
        """`q` is `[tokens, H, rank]` and `[tokens, H, R]`; the cache `[blocks, size, rank + R]`."""
        query = torch.cat(q, dim=-1)
        output = query.new_empty(len(query), self.num_heads, self.kv_lora_rank)
        cache = kv_cache[:, None]
        for piece in attn_metadata.pieces(self.sliding_window, cache):
            key = paged.read(cache, piece)  # [B, 1, S, rank + R]
            rows = piece.queries(query)
            value = key[..., : self.kv_lora_rank]
            result = F.scaled_dot_product_attention(
                rows, key, value, piece.visible, scale=self.scale
            )
            output[piece.tokens] = result.transpose(1, 2).flatten(0, 1).to(output.dtype)
        return output, None  # No log-sum-exp: there are no partial results to merge.


class LatentBackend(HostAttentionBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type[LatentMetadataBuilder]:
        return LatentMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return False

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return False
