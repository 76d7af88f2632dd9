"""Runs vLLM's Triton paged attention on the bed, and prints each call's finding as JSON."""

import json
from dataclasses import replace

import torch
from cuda_bed import arithmetic, interpreter
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode

from tests.oracle.paged import paged_call
from vllm_toy import check_attention


def run_kernel(call, window=(-1, -1), softcap=0, k_scale=None, v_scale=None, **options):
    output = torch.empty_like(call.query)
    unified_attention(
        *call.tensors,
        output,
        cu_seqlens_q=call.cu_seqlens_q,
        max_seqlen_q=int(call.cu_seqlens_q.diff().max()),
        seqused_k=call.cache_seqlens,
        max_seqlen_k=int(call.cache_seqlens.max()),
        softmax_scale=call.query.shape[-1] ** -0.5,
        causal=True,
        window_size=window,
        block_table=call.block_table,
        softcap=softcap,
        q_descale=None,
        k_descale=k_scale,
        v_descale=v_scale,
        kv_quant_mode=KVQuantMode.NONE if k_scale is None else KVQuantMode.FP8_PER_TENSOR,
        **options,
    )
    return output


def findings():
    def judge(call, output, **spec):
        found = check_attention(*call.tensors, output, **call.spec, is_causal=True, **spec)
        return {"verdict": found.verdict, "causes": found.causes, "text": str(found)}

    mixed = paged_call([1, 9, 1], [45, 30, 17], filler=1.0)
    yield "mixed", judge(mixed, run_kernel(mixed))
    features = {"window": (11, 0), "softcap": 4.0, "sinks": torch.tensor([1.0, 2.0, 3.0, 0.0])}
    yield "features", judge(mixed, run_kernel(mixed, **features), **features)

    decode = paged_call([1, 1], [45, 17], torch.float16, filler=1.0)
    slopes = {"alibi_slopes": torch.tensor([0.5, 0.25, 0.125, 0.0625])}
    yield "alibi", judge(decode, run_kernel(decode, **slopes), **slopes)
    yield "window", judge(decode, run_kernel(decode, window=(8, 0)), window=(7, 0))
    short = replace(decode, cache_seqlens=decode.cache_seqlens - torch.tensor([0, 1]).int())
    yield "length", judge(decode, run_kernel(short))
    table = decode.block_table.clone()
    table[0, 1] = table[1, 0]
    yield "block", judge(decode, run_kernel(replace(decode, block_table=table)))

    scales = {"k_scale": torch.tensor(0.3), "v_scale": torch.tensor(0.07)}
    float8 = replace(
        decode,
        key=(decode.key / 0.3).to(torch.float8_e4m3fn),
        value=(decode.value / 0.07).to(torch.float8_e4m3fn),
    )
    yield "float8", judge(float8, run_kernel(float8, **scales), **scales)
    ones = dict.fromkeys(scales, torch.tensor(1.0))
    yield "scales", judge(float8, run_kernel(float8, **ones), **scales)


if __name__ == "__main__":
    interpreter.install()
    arithmetic.install()
    torch.manual_seed(0)
    print(json.dumps(dict(findings())))
