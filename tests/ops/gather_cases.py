"""Also a program, because Triton chooses between interpreting and compiling on import."""

import random
import sys

import torch

from vllm_toy.ops.gather import Gather, Widths

ROOM = 8
# The query takes Triton's kernel more than one block, and no width fills its last.
WIDTHS = Widths(query=1100, key=24, value=20, output=48)


def call_tensors(num_tokens, dtype, device):
    """Q, K and V are strided views, as of a fused projection's output."""
    fused = torch.randn(num_tokens, sum(WIDTHS[:3]), device=device).to(dtype)
    output = torch.randn(num_tokens, WIDTHS.output, device=device).to(dtype)
    return (*fused.split(WIDTHS[:3], dim=1), output)


def assert_gathers(gather, dtype):
    draw = random.Random(0)
    for _ in range(20):
        num_tokens = draw.randint(1, 12)
        starts = [draw.randrange(num_tokens) for _ in range(2)]
        wanted = [slice(start, min(num_tokens, start + draw.randint(1, 3))) for start in starts]
        gather.select([*wanted, slice(500, 501)])  # The last lies beyond the call.
        tensors = call_tensors(num_tokens, dtype, "cpu")
        gather.take_inputs(*tensors[:3])
        gather.take_output(tensors[3].unflatten(1, (4, -1)))
        buffers = (gather.query, gather.key, gather.value, gather.output)
        for x, buffer in zip(tensors, buffers, strict=True):
            assert all(torch.equal(buffer[gather.rows(tokens)], x[tokens]) for tokens in wanted)


def interpret():
    from vllm_toy.ops.triton_kernels import copy_with_triton

    for name in ("float32", "float16"):  # The interpreter has no bfloat16 arithmetic of its own.
        dtype = getattr(torch, name)
        assert_gathers(Gather(ROOM, WIDTHS, dtype, torch.device("cpu"), copy_with_triton), dtype)
        print(name)


def compile_for_gpus():
    import triton
    from triton.backends.compiler import GPUTarget

    from vllm_toy.ops.triton_kernels import gather_kernel

    for capability, query, kv_width in ((80, "bf16", 1024), (90, "bf16", 0), (90, "fp8e4nv", 1024)):
        constants = {"WIDTH_A": 4096, "WIDTH_B": kv_width, "WIDTH_C": kv_width}
        names = gather_kernel.arg_names
        signature = {name: "*bf16" if name[:6] in ("source", "buffer") else "i32" for name in names}
        signature |= dict.fromkeys(constants, "constexpr")
        signature |= {"index": "*i32", "source_a": f"*{query}"}
        source = triton.compiler.ASTSource(gather_kernel, signature, constants)
        binary = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]
        print(f"sm_{capability}" if binary.startswith(b"\x7fELF") else "no binary")


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_gpus}[sys.argv[1]]()
