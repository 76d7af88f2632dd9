"""Run as a program, because Triton chooses between interpreting and compiling on import."""

import itertools
import sys

import torch

from vllm_toy import check_rope, ops
from vllm_toy.ops import triton_kernels


def interpret():
    grids = [(2, 3), (1, 4)]
    # The interpreter has no bfloat16 arithmetic of its own.
    for dtype, head_size, interleaved, batch in itertools.product(
        (torch.float32, torch.float16), (4, 64, 104), (True, False), ((), (2,))
    ):
        table = torch.cat(
            [ops.precompute_freqs_real_2d(head_size, *grid, 1e4).flatten(0, 1) for grid in grids]
        )
        query, key, _ = torch.randn(*batch, 10, 8, head_size).to(dtype).split([6, 1, 1], dim=-2)
        rotated = triton_kernels.rotate(query, key, table, interleaved)
        print(check_rope(query, key, *rotated, grids=grids, interleaved=interleaved).verdict)


def compile_for_gpus():
    import triton
    from triton.backends.compiler import GPUTarget

    for capability, dtype, head_size, interleaved in itertools.product(
        (80, 90), ("bf16", "fp32"), (64, 104), (True, False)
    ):
        constants, kernel = (
            triton_kernels.rotate_constants(16, 16, head_size, interleaved),
            triton_kernels.rotate_kernel,
        )
        signature = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
        signature |= dict.fromkeys(("query", "key", "query_out", "key_out"), f"*{dtype}") | {
            "cos_sin": "*fp32"
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        binary = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]
        print(f"sm_{capability}" if binary.startswith(b"\x7fELF") else "no binary")


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_gpus}[sys.argv[1]]()
