"""The host's attention back ends, plain and multi-head latent (MLA), on `paged`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_toy.errors import UnsupportedError
from vllm_toy.host import paged


@dataclass
class HostMetadata:
    """A step's sequences and block table, and how its attention is cut into chunks."""

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    # In vLLM 0.35, Gemma 4 finds it by this name, and clears it for the layers that stay causal.
    mm_prefix_range: paged.ImageRanges | None = None
    # By the arguments of `chunks`. The step's first layer makes the plan and the others reuse it.
    plans: dict[tuple[int | None, bool], list[paged.QueryChunk]] = field(default_factory=dict)

    def chunks(
        self, window: int | None, cache: torch.Tensor, has_image_mask: bool = False
    ) -> list[paged.QueryChunk]:
        key = (window, has_image_mask)
        if key not in self.plans:
            starts = self.query_start_loc.tolist()
            lengths = self.seq_lens.tolist()
            images = self.mm_prefix_range if has_image_mask else None
            self.plans[key] = paged.plan(starts, lengths, self.block_table, window, cache, images)
        return self.plans[key]


class HostMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # Abstract in the base class.
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> HostMetadata:
        common = common_attn_metadata
        return HostMetadata(
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.mm_req_doc_ranges,
        )


class HostAttention(AttentionImpl):
    """One layer's attention, with its window, softcap, sinks and ALiBi."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        if others:
            raise UnsupportedError(f"the host platform's attention lacks {', '.join(others)}")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap
        self.sinks = sinks

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        paged.write(kv_cache, key, value, slot_mapping)

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: HostMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attend into `output`. It and `query` are `[tokens, H, D]`; keys are cached."""
        if attn_metadata is None:  # A warm-up run, before the cache exists.
            return output.zero_()
        has_image_mask = bool(layer.use_mm_prefix)
        for chunk in attn_metadata.chunks(self.sliding_window, kv_cache, has_image_mask):
            output[chunk.tokens] = paged.attend(
                query,
                kv_cache,
                chunk,
                self.scale,
                self.logits_soft_cap,
                self.sinks,
                self.alibi_slopes,
            ).to(output.dtype)
        return output


class HostAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        "auto",
        "float16",
        "bfloat16",
        "fp8",
        "fp8_e4m3",
    ]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # The only name that vLLM's enum leaves to plugins.

    @staticmethod
    def get_impl_cls() -> type[HostAttention]:
        return HostAttention

    @staticmethod
    def get_builder_cls() -> type[HostMetadataBuilder]:
        return HostMetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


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
    """One layer's MLA, in the absorbed form for both prefill and decode.

    vLLM projects the queries into the latent space, where all heads share one cached key, whose
    leading part is also the value.
    """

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
        """Cache `latent`, `[tokens, rank]`, and `rotary_key`, `[tokens, 1, R]`."""
        paged.write(kv_cache[:, None], latent[:, None], rotary_key, slot_mapping)

    def forward_mqa(
        self, q: tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: HostMetadata, layer: Any
    ) -> tuple[Tensor, None]:
        """Attend in the latent space, and return `[tokens, H, rank]`.

        `q` is `[tokens, H, rank]` and `[tokens, H, R]`. The cache is `[blocks, size, rank + R]`.
        """
        query = torch.cat(q, dim=-1)
        output = query.new_empty(len(query), self.num_heads, self.kv_lora_rank)
        cache = kv_cache[:, None]
        for chunk in attn_metadata.chunks(self.sliding_window, cache):
            key = paged.read(cache, chunk)  # [B, 1, S, rank + R]
            rows = chunk.queries(query)
            value = key[..., : self.kv_lora_rank]
            result = F.scaled_dot_product_attention(
                rows, key, value, chunk.visible, scale=self.scale
            )
            output[chunk.tokens] = result.transpose(1, 2).flatten(0, 1).to(output.dtype)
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
