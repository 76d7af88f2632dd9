"""RoPE and attention on a GPU, in bfloat16. It needs torch and Triton, and no vLLM."""

import functools
from collections.abc import Callable

import torch

from scripts.benchmarks import peers
from scripts.benchmarks.measuring import interleave, print_table, ratio
from vllm_toy import ops


def compare(
    device: str, grids: list[tuple[int, int]], repeats: int, rounds: int
) -> list[list[str]]:
    query, key, value, table = peers.inputs(grids, torch.bfloat16, device)
    seq_lens, turns = peers.lengths(grids), torch.complex(*table[:, None].chunk(2, dim=-1))
    mask, source = peers.block_mask(seq_lens, query), torch.stack([query, key])

    def our_rope(interleaved: bool = True) -> tuple[torch.Tensor, ...]:
        return ops.apply_rotary_emb_vit(query, key, table, interleaved)

    def complex_rope() -> list[torch.Tensor]:
        return [peers.complex_rope(x, turns) for x in (query, key)]

    work = {
        "rope": our_rope,
        "rope halves": lambda: our_rope(False),
        "complex": complex_rope,
        "copy": source.clone,
        "ours": lambda: ops.packed_attention(*our_rope(), value, seq_lens),
        "complex and flash": lambda: ops.packed_attention(*complex_rope(), value, seq_lens),
        "dense": lambda: peers.sdpa(*complex_rope(), value, mask),
    }
    peers.assert_agree(our_rope(False)[0], peers.unfused_rope(query, table, False))
    for name in ("complex and flash", "dense"):
        peers.assert_agree(work["ours"](), work[name]())

    def batch(run: Callable[[], object]) -> None:
        for _ in range(repeats):
            run()
        torch.get_device_module(device).synchronize()

    batches = {name: functools.partial(batch, run) for name, run in work.items()}
    interleave(batches, 1)
    seconds = interleave(batches, rounds)
    return [
        [text, ratio(seconds[peer], seconds[ours]), target]
        for text, ours, peer, target in (
            ("RoPE against the complex form", "rope", "complex", "3"),
            ("RoPE against a copy of Q and K", "rope", "copy", "0.7"),
            ("RoPE in halves against a copy of Q and K", "rope halves", "copy", "0.7"),
            ("RoPE and attention against a dense mask", "ours", "dense", "5"),
            (
                "The same against complex RoPE and the same flash call",
                "ours",
                "complex and flash",
                "1.3",
            ),
        )
    ]


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("Nothing was measured: torch finds no CUDA device.")
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}; eight 64x64 images\n")
    with torch.inference_mode():
        print_table(
            ["Work", "Speed-up (range)", "Target on an H100"],
            compare("cuda", [(64, 64)] * 8, repeats=20, rounds=9),
        )


if __name__ == "__main__":
    main()
