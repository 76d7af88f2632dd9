"""Attention calls for property-based tests."""

import torch
from hypothesis import strategies as st


@st.composite
def any_call(draw, dtypes=(torch.float32, torch.float16, torch.bfloat16)):
    """Any mix of keywords, with tensors that range from tame to nasty."""
    torch.manual_seed(draw(st.integers(0, 2**31)))

    def pick(*options):
        return draw(st.sampled_from(options))

    def maybe():
        return pick(False, False, True)

    batch = pick(1, 2)
    kv_heads = pick(1, 2)
    size = pick(8, 64, 104)
    heads = kv_heads * pick(1, 3)
    rows = pick(17, 1, 2, 70)
    keys = rows + pick(0, 0, 5, 300)
    gain = pick(1, 0.05, 2, 5, 20)
    shift = pick(0, 0, 0, 3, 30)
    query = torch.randn(batch, heads, rows, size) * gain
    key = torch.randn(batch, kv_heads, keys, size) * gain + shift
    value = torch.randn(batch, kv_heads, keys, pick(size, 24)) * pick(1, 0.01, 100) + pick(0, 0, 5)
    spec = {"is_causal": maybe(), "query_offset": keys - rows}
    if maybe():
        spec["window"] = pick(1, 4, 50)
    if maybe():
        spec["scale"] = pick(0.05, 0.3)
    if maybe():
        spec["softcap"] = pick(5.0, 50.0)
    if maybe():
        spec["sinks"] = torch.randn(heads) * 3
    if maybe():
        spec["alibi_slopes"] = torch.rand(heads) / 2
    if maybe():
        shape = pick((rows, keys), (batch, 1, 1, keys), (batch, heads, rows, keys))
        spec["attn_mask"] = pick(torch.rand(shape) < 0.7, torch.randn(shape).bfloat16().float())
    if maybe():
        spec["key_indices"] = torch.randint(-1, keys, (rows, 12))
    if rows == keys > 1 and maybe():
        cut = draw(st.integers(1, rows - 1))
        spec["seq_lens"] = [cut, rows - cut]
    dtype = pick(*dtypes)
    return query.to(dtype), key.to(dtype), value.to(dtype), spec
