"""Time and memory of checks whose mask or cache is far larger than what a row sees.

Each call is checked in a process of its own, since a process's peak memory never falls.
"""

import multiprocessing
import resource
import time
from collections.abc import Callable
from functools import partial

import torch

from vllm_toy import Finding, check_attention

Check = Callable[[], Finding]


def masked(num_keys: int) -> Check:
    """One head, whose `mask_mod` is a window of 256. Equal values make the output known."""
    query, key = torch.randn(2, 1, 1, num_keys, 64, dtype=torch.bfloat16)
    value = torch.ones_like(key)

    def window(b: torch.Tensor, h: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return (k <= q) & (k > q - 256)

    return partial(check_attention, query, key, value, value, mask_mod=window)


def paged(num_sequences: int, num_blocks: int) -> Check:
    """Decode over 1,024 keys for each sequence, in blocks of 16, with 8 heads on 2 KV heads."""
    query = torch.randn(num_sequences, 8, 64, dtype=torch.bfloat16)
    key = torch.randn(num_blocks, 16, 2, 64, dtype=torch.bfloat16)
    table = torch.randperm(num_blocks)[: num_sequences * 64].view(num_sequences, 64)
    tensors = (query, key, torch.ones_like(key), torch.ones_like(query))
    return partial(check_attention, *tensors, block_table=table, cache_seqlens=1024)


CALLS: dict[str, Callable[[], Check]] = {
    "mask_mod, 8,192 keys": partial(masked, 8192),
    "mask_mod, 32,768 keys": partial(masked, 32768),
    "paged, 32 sequences in 2,048 blocks": partial(paged, 32, 2048),
    "paged, 32 sequences in 32,768 blocks": partial(paged, 32, 32768),
    "paged, 256 sequences in 32,768 blocks": partial(paged, 256, 32768),
}


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name: str) -> None:
    torch.manual_seed(0)
    check = CALLS[name]()
    before = peak_mib()
    start = time.process_time()
    finding = check()
    seconds = time.process_time() - start
    print(f"{name}: {finding.verdict}, {seconds:.2f} s of CPU, {peak_mib() - before:.0f} MiB more")


if __name__ == "__main__":
    for name in CALLS:
        process = multiprocessing.get_context("fork").Process(target=measure, args=(name,))
        process.start()
        process.join()
