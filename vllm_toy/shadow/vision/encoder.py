"""The tap on vLLM's encoder attention, in a tower that we do not know."""

import dataclasses

import torch
from torch import Tensor, nn

from vllm_toy.integration.copies import to_host
from vllm_toy.integration.protocols import EncoderAttention
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.tap import Context
from vllm_toy.shadow.vision.tap import EncoderTap
from vllm_toy.trace.schema import Layer


class GenericEncoderTap(EncoderTap):
    """On one `MMEncoderAttention`. Sequence boundaries have to come from its arguments."""

    def __init__(
        self,
        layer: Layer,
        module: EncoderAttention,
        spec: AttentionSpec,
        projection: nn.Module | None,
    ) -> None:
        spec = dataclasses.replace(spec, scale=module.scale)
        super().__init__(layer, module.head_size, spec, projection)
        self._module = module

    def install(self, context: Context) -> None:
        super().install(context)
        on_inputs = context.guard(lambda module, args, kwargs: self._copy_inputs(*args, **kwargs))
        self._module.register_forward_pre_hook(on_inputs, with_kwargs=True)
        self._module.register_forward_hook(context.guard(self._copy_output))

    def _copy_inputs(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        max_seqlen: object = None,
        sequence_lengths: Tensor | None = None,
    ) -> Account | None:
        """Tensors are `[B, L, H, D]` or `[B, L, H * D]`."""
        module = self._module
        # FlashInfer's cu_seqlens count elements, and it gets the lengths as well.
        lengths = sequence_lengths
        if lengths is None and cu_seqlens is not None:
            lengths = cu_seqlens.diff()
        is_cross_attention = key.shape[1] != query.shape[1]
        if is_cross_attention:  # It does not pack, so one entry stands for all.
            query, key, value = (x[:1] for x in (query, key, value))

        batch, length = query.shape[:2]
        num_sequences = batch * (1 if lengths is None else lengths.numel())
        group = module.num_heads // module.num_kv_heads
        by_head = query.reshape(-1, module.num_heads, module.head_size)
        job = self._open(by_head, self._next_crops(num_sequences), num_sequences, group)
        if job is None:
            return None

        self._keep("query", query)
        kv_heads = slice(self._heads.start // group, self._heads.stop // group)
        kv_shape = (-1, module.num_kv_heads, module.head_size)
        job.tensors["key"] = to_host(key.reshape(kv_shape)[:, kv_heads])
        job.tensors["value"] = to_host(value.reshape(kv_shape)[:, kv_heads])
        if not is_cross_attention:
            lengths = torch.tensor([length]) if lengths is None else lengths.flatten()
            job.seq_lens = to_host(lengths.repeat(batch))
        return "vision"

    def _copy_output(self, module: nn.Module, args: object, output: Tensor) -> Account | None:
        if self._job is None:
            return None
        num_rows = len(self._job.tensors["query"])
        by_head = output.reshape(-1, self._module.num_heads, self._module.head_size)
        self._keep("output", by_head[:num_rows])
        if self._projection is None:
            self._close()
        return "vision"
