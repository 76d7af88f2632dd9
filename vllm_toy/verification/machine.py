"""What this machine can give the reference: cores, memory, and a rate of products.

Run as a module, it prints the `Capacity` of the device that its argument names.
"""

import contextlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from vllm_toy import _USERS_THREADS
from vllm_toy.errors import UnsupportedError
from vllm_toy.trace.engine_runs import from_line
from vllm_toy.trace.schema import to_line

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# In versions 2 and 1: the files of the limit and of the use, and the prefix in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_MEASURING_SECONDS = 0.1


@dataclass(frozen=True)
class Capacity:
    name: str  # Such as "16 cores".
    free_memory: int
    flops: float  # In float32 products, a second.


@contextlib.contextmanager
def all_cores() -> Iterator[None]:
    """Let torch use every core within the block. vLLM's workers leave it a single thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(num_threads())
    try:
        yield
    finally:
        torch.set_num_threads(before)


def num_threads() -> int:
    """Count the cores that this process may use, unless the user's OMP_NUM_THREADS says."""
    stated = _USERS_THREADS.partition(",")[0].strip()
    if stated.isdecimal() and int(stated):
        return int(stated)
    return min([len(os.sched_getaffinity(0)), *_cpu_quotas()])


def free_memory(device: torch.device) -> int:
    """Count the bytes that can still be had. Swap, the page cache and torch's cache count."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        unused = module.memory_reserved(device) - module.memory_allocated(device)
        return module.mem_get_info(device)[0] + unused
    return min([psutil.virtual_memory().available, *_room_in_cgroups()]) + psutil.swap_memory().free


def capacity_of(device: torch.device) -> Capacity:
    """Measure a device. For a GPU, another process does, as its context would crowd an engine."""
    if device.type == "cpu":
        return _measure(device)
    command = [sys.executable, "-P", "-m", __name__, str(device)]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UnsupportedError(f"the reference cannot run on {device}: {why}")
    return from_line(done.stdout.splitlines()[-1], Capacity)


def _measure(device: torch.device) -> Capacity:
    is_cpu = device.type == "cpu"
    size = 768 if is_cpu else 4096
    free = free_memory(device)
    x = torch.ones(size, size, device=device)
    times: list[float] = []
    with all_cores():
        while len(times) < 3 or sum(times) < _MEASURING_SECONDS:
            start = time.perf_counter()
            (x @ x)[0, 0].item()  # Reading a number waits for the device.
            times.append(time.perf_counter() - start)
    cores = num_threads()
    name = f"{cores} {'core' if cores == 1 else 'cores'}" if is_cpu else str(device)
    return Capacity(name, free, 2 * size**3 / min(times))


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its parents, whose limits all apply."""
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (_CGROUPS / controllers / each for each in (own, *own.parents))


def _room_in_cgroups() -> Iterator[int]:
    for folder in _cgroups("memory"):
        for limit, used, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # No such file, or no limit.
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = (f"{prefix}active_file", f"{prefix}inactive_file")
                yield room + sum(int(stat.get(name, 0)) for name in cache)


def _cpu_quotas() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with contextlib.suppress(OSError, ValueError):  # No such file, or no limit.
                quota, period = map(int, " ".join((folder / x).read_text() for x in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


if __name__ == "__main__":
    print(to_line(_measure(torch.device(sys.argv[1]))).decode(), end="")
