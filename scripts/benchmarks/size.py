"""The cost of checking `[1, 32768, 192]`, beside a bare chunked float64 reference."""

import argparse

import torch
import torch.nn.functional as F

from scripts.benchmarks.measuring import (
    interleave,
    peak_extra_mib,
    print_hardware,
    print_table,
    ratio,
)
from vllm_toy import check_attention

_CHUNK = 128


def plain(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    scale = query.shape[-1] ** -0.5
    output = torch.empty_like(query)
    for rows, target in zip(query.split(_CHUNK, 1), output.split(_CHUNK, 1), strict=True):
        target.copy_((rows @ key.mT).mul_(scale).softmax(dim=-1) @ value)
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print_hardware()
    tensors = torch.randn(3, 1, 32768, 192, generator=torch.manual_seed(0)).unbind()
    fused = F.scaled_dot_product_attention(*(x[None] for x in tensors))[0]
    by_hand = plain(*tensors)
    print(
        f"SDPA and a hand-written softmax differ by a sum of {(fused - by_hand).abs().sum():.3g}."
    )
    for name, output in (("SDPA", fused), ("Hand-written", by_hand)):
        with peak_extra_mib() as peak:
            print(f"{name}: {check_attention(*tensors, output)}")
        print(f"  The check took {peak[0]:.0f} MiB of extra memory.")
    work = {
        "bare": lambda: plain(*(x.double() for x in tensors)),
        "full": lambda: check_attention(*tensors, fused),
        "sampled": lambda: check_attention(*tensors, fused, max_rows=256),
    }
    seconds = interleave(work, args.rounds)
    print_table(
        ["Time", "Ratio"],
        [
            ["Full check / bare reference", ratio(seconds["full"], seconds["bare"])],
            ["max_rows=256 / full check", ratio(seconds["sampled"], seconds["full"])],
        ],
    )


if __name__ == "__main__":
    main()
