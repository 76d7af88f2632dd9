"""Whether a layer's window and softcap made any difference to the rows of one check."""

import torch
from torch import Tensor

from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.precision import working_precision

# In units of roundoff: a change of the weights that is larger than a row's budget.
_VISIBLE_CHANGE = 4.0


def not_exercised(query: Tensor, key: Tensor, spec: AttentionSpec, dtype: str) -> tuple[str, ...]:
    """`query`, `[L, H, D]`, stands at the spec's offset in `key`, `[S, kv_heads, D]`."""
    assert isinstance(spec.query_offset, int)
    positions = spec.query_offset + torch.arange(len(query))
    unused = []
    window = spec.band.window
    if window is not None and positions[-1] < window:
        unused.append("window")
    if spec.softcap is not None:
        roundoff = working_precision(dtype, ()).roundoff
        if _change_by_softcap(query, key, positions, spec) <= _VISIBLE_CHANGE * roundoff:
            unused.append("softcap")
    return tuple(unused)


def _change_by_softcap(query: Tensor, key: Tensor, positions: Tensor, spec: AttentionSpec) -> float:
    """The largest relative change of a row's weights. A bias or a sink is left out."""
    assert spec.kv_heads is not None
    assert spec.scale is not None
    assert spec.softcap is not None
    distance = positions[:, None] - torch.arange(len(key))
    is_ahead = distance < 0 if spec.attn_mask is None else ~spec.attn_mask
    hidden = is_ahead | (distance >= (spec.band.window or len(key)))
    largest = 0.0
    for kv_head in spec.kv_heads.unique():
        heads = query[:, spec.kv_heads == kv_head].transpose(0, 1).float()
        logits = heads @ key[:, kv_head].float().T * spec.scale
        capped = (logits / spec.softcap).tanh() * spec.softcap
        right = capped.masked_fill_(hidden, -torch.inf).softmax(dim=-1)
        change = logits.masked_fill_(hidden, -torch.inf).softmax(dim=-1) - right
        largest = max(largest, float((change.norm(dim=-1) / right.norm(dim=-1)).max()))
    return largest
