"""What the benchmarks share: interleaved timing, ratios with their spread, and tables."""

import contextlib
import ctypes
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch


def print_hardware() -> None:
    import cpuinfo  # It comes with vLLM, which the GPU benchmark does without.

    cpu, threads = cpuinfo.get_cpu_info(), torch.get_num_threads()
    native = "with" if {"avx512_bf16", "amx_bf16"} & set(cpu["flags"]) else "without"
    print(
        f"{cpu['brand_raw']}, {threads} threads, {native} native bfloat16; "
        f"torch {torch.__version__}"
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def interleave(
    work: Mapping[str, Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Time each piece of work once per round, so that a slow spell hits them all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for index in range(rounds):
        for name in list(work)[:: -1 if index % 2 else 1]:
            start = clock()
            work[name]()
            seconds[name].append(clock() - start)
    return seconds


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.3g} ({min(ratios):.3g} to {max(ratios):.3g})"


@contextlib.contextmanager
def peak_extra_mib() -> Iterator[list[float]]:
    """Afterwards the list holds how far resident memory rose. Linux with glibc only."""

    def high_water_mark() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)  # Memory that glibc has kept would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the mark.
    before, result = high_water_mark(), []
    yield result
    result.append(high_water_mark() - before)
