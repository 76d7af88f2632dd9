"""The attention back end: vLLM's interface around `paged`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_toy.errors import UnsupportedError
from vllm_toy.host import paged


@dataclass
class HostMetadata:
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    # In vLLM 0.35, Gemma 4 finds it by this name, and clears it for the layers that stay causal.
    mm_prefix_range: paged.Images | None = None
    # By the arguments of `pieces`. The step's first layer makes the plan and the others reuse it.
    plans: dict[tuple[int | None, bool], list[paged.Piece]] = field(default_factory=dict)

    def pieces(
        self, window: int | None, cache: torch.Tensor, has_image_mask: bool = False
    ) -> list[paged.Piece]:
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
        """`query` and `output` are `[tokens, H, D]`. Keys and values come from the cache."""
        if attn_metadata is None:  # A warm-up run, before the cache exists.
            return output.zero_()
        has_image_mask = bool(layer.use_mm_prefix)
        for piece in attn_metadata.pieces(self.sliding_window, kv_cache, has_image_mask):
            output[piece.tokens] = paged.attend(
                query,
                kv_cache,
                piece,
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
