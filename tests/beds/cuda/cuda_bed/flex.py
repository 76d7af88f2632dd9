"""The kernel that torch compiles for FlexAttention on a GPU.

torch's eager form ignores which blocks a block mask lists, and scores the whole cache. Like the
compiled kernel, this one visits only the listed blocks, and applies `mask_mod` within them.
"""

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

from cuda_bed.graphs import one_launch


def _listed_keys(counts: Tensor, blocks: Tensor, query_block: int, block_size: int) -> Tensor:
    listed = blocks[0, 0, query_block, : counts[0, 0, query_block]].long()
    return (listed[:, None] * block_size + torch.arange(block_size)).flatten()


def _keys_to_visit(mask: torch_flex.BlockMask, query_block: int) -> Tensor:
    block_size = mask.BLOCK_SIZE[1]
    keys = _listed_keys(mask.kv_num_blocks, mask.kv_indices, query_block, block_size)
    if mask.full_kv_indices is not None:
        full = _listed_keys(mask.full_kv_num_blocks, mask.full_kv_indices, query_block, block_size)
        keys = torch.cat([keys, full])
    return keys[keys < mask.seq_lengths[1]]


def _weighted_mean(scores: Tensor, values: Tensor) -> Tensor:
    """Weights are rounded to the values' dtype before they are normalised, as in the kernel."""
    weights = (scores - scores.amax(-1, keepdim=True)).exp().nan_to_num(0.0)
    total = weights.sum(-1, keepdim=True).clamp(min=1)  # Less only in a row that sees nothing.
    return weights.to(values.dtype).float() @ values.float() / total


@one_launch
def flex_attention(query, key, value, score_mod, block_mask, scale, return_aux=None, **tuning):
    """Tensors are `[1, heads, tokens, head_size]`."""
    if score_mod is not None or return_aux is not None:
        raise NotImplementedError("The CUDA bed's FlexAttention has no score_mod or return_aux.")
    group = query.shape[1] // key.shape[1]
    batch = torch.tensor(0)
    heads = torch.arange(query.shape[1])[:, None, None]
    output = query.new_zeros(*query.shape[:3], value.shape[3])
    for query_block, rows in enumerate(
        torch.arange(query.shape[2]).split(block_mask.BLOCK_SIZE[0])
    ):
        columns = _keys_to_visit(block_mask, query_block)
        if len(columns) == 0:
            continue
        keys = key[:, :, columns].repeat_interleave(group, dim=1)
        values = value[:, :, columns].repeat_interleave(group, dim=1)
        scores = query[:, :, rows].float() @ keys.float().mT * scale
        visible = block_mask.mask_mod(batch, heads, rows[:, None], columns[None, :])
        mean = _weighted_mean(scores.where(visible, -torch.inf), values)
        output[:, :, rows] = mean.to(output.dtype)
    return output


def install() -> None:
    torch_flex.flex_attention = flex_attention
