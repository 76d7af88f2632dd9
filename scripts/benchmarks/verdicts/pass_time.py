"""The CPU time of checks that pass, over that of an earlier release.

    python -m scripts.benchmarks.verdicts.pass_time [REVISION]

Each version runs in a process of its own, with one thread, and the two take turns.
"""

import argparse
import io
import multiprocessing
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from scripts.benchmarks.measuring import print_hardware, print_table, ratio

_ROOT = Path(__file__).parents[3]
_ROUNDS = 21
_SECONDS_PER_TURN = 0.1
# Whether glibc hands freed memory back differs by chance between processes, and the page faults
# that follow can be a third of a small check's time.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_MAX_": "0"}


class Call(NamedTuple):
    heads: int
    kv_heads: int
    rows: int
    keys: int
    dtype: torch.dtype
    is_causal: bool = False
    window: int | None = None

    def spec(self) -> dict[str, object]:
        offset = self.keys - self.rows if self.is_causal else 0
        return {"is_causal": self.is_causal, "query_offset": offset, "window": self.window}

    def tensors(self) -> list[torch.Tensor]:
        """Q, K, V and a sound output, each `[1, H, L, 64]`."""
        torch.manual_seed(0)
        query = torch.randn(1, self.heads, self.rows, 64).to(self.dtype)
        key, value = torch.randn(2, 1, self.kv_heads, self.keys, 64).to(self.dtype)
        mask = torch.ones(self.rows, self.keys, dtype=torch.bool)
        if self.is_causal:
            mask = mask.tril(self.keys - self.rows)
        if self.window is not None:
            mask = mask.triu(self.keys - self.rows - self.window + 1)
        output = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return [query, key, value, output]


CALLS = {
    "16 tokens": Call(4, 4, 16, 16, torch.bfloat16, is_causal=True),
    "Decode, 300 keys": Call(8, 2, 1, 300, torch.bfloat16, is_causal=True),
    "Decode, 8,192 keys": Call(8, 2, 1, 8192, torch.bfloat16, is_causal=True),
    "Prefill, 512 tokens, window 128": Call(8, 2, 512, 512, torch.bfloat16, True, window=128),
    "Image, 1,024 patches, float32": Call(4, 4, 1024, 1024, torch.float32),
}


def _serve(root: str, connection: Connection) -> None:
    """Answer each call with the seconds that the package under `root` takes to check it."""
    sys.path.insert(0, root)
    import vllm_toy

    assert Path(vllm_toy.__file__).is_relative_to(root), vllm_toy.__file__
    torch.set_num_threads(1)
    for name in iter(connection.recv, None):
        tensors = CALLS[name].tensors()
        spec = CALLS[name].spec()
        count = 0
        start = time.process_time()
        while time.process_time() - start < _SECONDS_PER_TURN:
            finding = vllm_toy.check_attention(*tensors, **spec)
            assert finding.verdict == "rounding", str(finding)
            count += 1
        connection.send((time.process_time() - start) / count)


def _start(root: str) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=_serve, args=(root, theirs), daemon=True).start()
    return ours


def _take_turns(name: str, now: Connection, before: Connection) -> list[str]:
    seconds: dict[Connection, list[float]] = {now: [], before: []}
    for index in range(_ROUNDS + 1):
        for version in (now, before) if index % 2 else (before, now):
            version.send(name)
            taken = version.recv()
            if index:  # The first round warms up.
                seconds[version].append(taken)
    return [name, f"{1000 * min(seconds[now]):.3g}", ratio(seconds[now], seconds[before])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default="f3e0273")
    revision = parser.parse_args().revision
    command = ["git", "archive", revision, "vllm_toy"]
    archive = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE, check=True).stdout
    os.environ.update(_KEEP_MEMORY)
    print_hardware()
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        now = _start(str(_ROOT))
        before = _start(folder)
        rows = [_take_turns(name, now, before) for name in CALLS]
        now.send(None)
        before.send(None)
    print_table(["Call", "Milliseconds", f"Over {revision}"], rows)


if __name__ == "__main__":
    main()
