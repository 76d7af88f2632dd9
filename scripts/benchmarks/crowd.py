"""A server with everything on, under 64 clients, some of which hang up or ask to be checked.

At the end it is killed with SIGKILL, and the report is made from what it left.
"""

import argparse
import itertools
import os
import signal
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from scripts.benchmarks.measuring import print_hardware, print_table
from tests.support.checkpoints import SMOLVLM
from tests.support.engines import Server, serve
from tests.support.inputs import PROMPTS, messages, noise_images
from tests.support.traces import toy, toy_json

CLIENTS = 64
ASKS_A_MINUTE = 4
# One request in so many. They share no factor, so every combination occurs.
HANGS_UP = 5
ASKS = 7
HAS_IMAGE = 32
TOKENS = 32


@dataclass
class Crowd:
    server: Server
    deadline: float
    numbers: itertools.count = field(default_factory=itertools.count)
    outcomes: list[str] = field(default_factory=list)

    def visit(self) -> None:
        while time.monotonic() < self.deadline:
            try:
                self.outcomes.append(self._request(next(self.numbers)))
            except httpx.HTTPError as error:
                self.outcomes.append(f"failed ({type(error).__name__})")

    def _request(self, number: int) -> str:
        images = [] if number % HAS_IMAGE else noise_images(number, [(256, 192)])
        body = {
            "messages": messages(images, f"{number}. {PROMPTS[number % len(PROMPTS)]}"),
            "max_tokens": TOKENS,
            "ignore_eos": True,
            "stream": True,
            "vllm_xargs": {} if number % ASKS else {"vllm_toy_check": 1},
        }
        with self.server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            lines = filter(None, response.raise_for_status().iter_lines())
            if number % HANGS_UP == 1:
                list(itertools.islice(lines, number % TOKENS))
                return "hung up"
            *_, last = lines
        return "answered" if last == "data: [DONE]" else "failed (cut short)"


def processes_of(server: Server) -> list[psutil.Process]:
    first = psutil.Process(server.process.pid)
    return [first, *first.children(recursive=True)]


def hold(server: Server, trace: Path, seconds: float) -> list[list[str]]:
    crowd = Crowd(server, time.monotonic() + seconds)
    scrapes = []
    sizes = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(crowd.visit) for _ in range(CLIENTS)]
        while time.monotonic() < crowd.deadline:
            time.sleep(seconds / 20)
            start = time.monotonic()
            server.metric("vllm_toy_shadow_errors_total")
            scrapes.append(time.monotonic() - start)
            sizes.append(sum(each.memory_info().rss for each in processes_of(server)))
        control_code = toy("control", trace, "--budget", 0.02, "--wait", 30)[0]
    for client in clients:
        client.result()
    server.rpc("vllm_toy_flush")
    (status,) = server.rpc("vllm_toy_status")
    return [
        ["Requests", str(dict(Counter(crowd.outcomes)))],
        ["Asked to be checked", str(status["asked"])],
        ["Checks of attention and RoPE", str(status["verdicts"])],
        ["Checks of parts", f"{status['part_verdicts']}, of {status['part_tokens']:,} tokens"],
        ["Errors, dropped", f"{status['errors']}, {status['dropped']}"],
        ["Skipped checks; tokens", f"{status['skipped']}; {status['part_skipped']}"],
        ["/metrics: median, longest", f"{statistics.median(scrapes):.2f} s, {max(scrapes):.2f} s"],
        ["`control` under load: exit code", str(control_code)],
        ["Memory at the end, over that half-way", f"{sizes[-1] / sizes[len(sizes) // 2]:.3f}"],
        ["Held afterwards", str(server.rpc("shadow_holdings")[0])],
    ]


def kill(server: Server, trace: Path) -> list[list[str]]:
    before = toy_json("report", trace)[1]
    processes = processes_of(server)
    os.killpg(server.process.pid, signal.SIGKILL)  # The reference is in a group of its own.
    _, left = psutil.wait_procs(processes, timeout=30)
    running = [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
    code, after = toy_json("report", trace)
    is_whole = all(after[key] == before[key] for key in ("layers", "parts"))
    size = sum(path.stat().st_size for path in trace.rglob("*"))
    return [
        ["After kill -9: the report", f"{after['verdict']}, exit code {code}, whole: {is_whole}"],
        ["Processes left", str(len(running))],
        ["The trace, MiB", f"{size / 2**20:.1f}"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=240)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        flags = [
            *("--plugin", "vllm_toy", "--toy-shadow", trace),
            *("--toy-shadow-requests", ASKS_A_MINUTE),
            *("--max-num-seqs", CLIENTS, "--max-model-len", 512),
            *("--mm-processor-kwargs", {"do_image_splitting": False}),
        ]
        with serve(SMOLVLM, Path(folder, "log"), *flags) as server:
            rows = hold(server, trace, args.seconds) + kill(server, trace)
    print_hardware()
    print_table(["Measure", "Result"], rows)


if __name__ == "__main__":
    main()
