"""The host's linear attention equals whole-sequence references, wherever a request is cut."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from vllm_toy.host.linear_attention import convolve, recur

chunks = st.lists(st.integers(1, 6), min_size=1, max_size=4)


@given(chunks=chunks, width=st.integers(1, 4))
def test_convolution(chunks, width):
    torch.manual_seed(0)
    x = torch.randn(sum(chunks), 5)
    weight = torch.randn(5, width)
    expected = F.silu(F.conv1d(F.pad(x.T, (width - 1, 0)), weight[:, None], groups=5)).T
    history = torch.zeros(width - 1, 5)
    got = [convolve(chunk, weight, history) for chunk in x.split(chunks)]
    torch.testing.assert_close(torch.cat(got), expected)


@given(chunks=chunks, group=st.integers(1, 2))
def test_recurrence(chunks, group):
    torch.manual_seed(0)
    num_heads = 2 * group
    query, key = torch.randn(2, sum(chunks), 2, 8)
    value = torch.randn(sum(chunks), num_heads, 6)
    decay, beta = 0.5 + torch.rand(2, sum(chunks), num_heads) / 2
    expected, final_state = torch_chunk_gated_delta_rule(
        query.repeat_interleave(group, 1)[None],
        key.repeat_interleave(group, 1)[None],
        value[None],
        g=decay.log()[None],
        beta=beta[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    state = torch.zeros(num_heads, 6, 8)
    steps = zip(*(x.split(chunks) for x in (query, key, value, decay, beta)), strict=True)
    got = [recur(*step, state) for step in steps]
    torch.testing.assert_close(torch.cat(got), expected[0])
    torch.testing.assert_close(state, final_state[0].mT)
