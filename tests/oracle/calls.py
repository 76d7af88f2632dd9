"""Attention calls for the oracle's tests."""

import torch


def qkv(dtype=torch.bfloat16, rows=16, keys=None, heads=4, kv_heads=None, size=32, gain=1.0):
    query = torch.randn(1, heads, rows, size) * gain
    key = torch.randn(1, kv_heads or heads, keys or rows, size) * gain
    value = torch.randn_like(key)
    return query.to(dtype), key.to(dtype), value.to(dtype)
