"""Paged and packed calls, and attention on them that is written apart from the oracle."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


def offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def one_sequence(q, k, v, is_causal=False, window=(-1, -1), scale=None):
    """In float32, on `[n, H, D]` tensors, with the last query on the last key."""
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = window
    mask = torch.ones_like(ahead, dtype=torch.bool)
    if is_causal:
        mask &= ahead <= 0
    if left >= 0:
        mask &= ahead >= -left
    if right >= 0:
        mask &= ahead <= right
    tensors = [x.float().transpose(0, 1) for x in (q, k, v)]
    output = F.scaled_dot_product_attention(*tensors, mask, scale=scale, enable_gqa=True)
    return output.transpose(0, 1).to(q.dtype)


@dataclass
class PagedCall:
    query: Tensor  # [N, H, D]
    key: Tensor  # [blocks, block_size, Hkv, D]
    value: Tensor
    block_table: Tensor
    cu_seqlens_q: Tensor
    cache_seqlens: Tensor

    @property
    def tensors(self):
        return self.query, self.key, self.value

    @property
    def spec(self):
        names = ("block_table", "cu_seqlens_q", "cache_seqlens")
        return {name: getattr(self, name) for name in names}

    def unpaged(self, cache):
        """Each sequence's rows of `cache`."""
        rows = zip(self.block_table.clamp(min=0), self.cache_seqlens, strict=True)
        return [cache[blocks].flatten(0, 1)[:length] for blocks, length in rows]

    def output(self, **options):
        queries = self.query.split(self.cu_seqlens_q.diff().tolist())
        sequences = zip(queries, self.unpaged(self.key), self.unpaged(self.value), strict=True)
        return torch.cat([one_sequence(*tensors, **options) for tensors in sequences])


def paged_call(query_lens, key_lens, dtype=torch.bfloat16, block_size=16, filler=torch.nan):
    """Its blocks are shuffled, its table is padded with -1, and unused slots hold `filler`."""
    counts = [-(-length // block_size) for length in key_lens]
    free = torch.randperm(sum(counts) + 3).tolist()
    key, value = torch.full((2, len(free), block_size, 2, 32), filler, dtype=dtype)
    table = torch.full((len(counts), max(counts) + 1), -1, dtype=torch.int32)
    for sequence, length in enumerate(key_lens):
        for entry in range(counts[sequence]):
            block = free.pop()
            used = min(block_size, length - entry * block_size)
            table[sequence, entry] = block
            key[block, :used] = 1.5 * torch.randn(used, 2, 32)
            value[block, :used] = torch.randn(used, 2, 32)
    query = (1.5 * torch.randn(sum(query_lens), 4, 32)).to(dtype)
    return PagedCall(query, key, value, table, offsets(query_lens), torch.tensor(key_lens).int())
