"""What shadow mode costs at its default budget: two servers get the same load in turn."""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from scripts.benchmarks.measuring import print_hardware, print_table, ratio
from tests.support.checkpoints import SMOLLM, SMOLVLM
from tests.support.engines import Server, serve
from tests.support.inputs import messages, noise_images, random_tokens
from vllm_toy import load_trace
from vllm_toy.results.summary import summarise

CLIENTS = 8
WARM_UP_ROUNDS = 4
MODELS = {"SmolLM2": SMOLLM, "SmolVLM": SMOLVLM}
Request = tuple[str, dict[str, Any]]


class Turn(NamedTuple):
    seconds: float
    answers: list[list[int]]
    gaps: list[float]  # Between two tokens of an answer.


def make_request(model: str, seed: int, tokens: int) -> Request:
    body = {
        "max_tokens": tokens + seed % 7,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "return_token_ids": True,
    }
    if model == SMOLVLM:
        return "/v1/chat/completions", body | {
            "messages": messages(noise_images(seed, [(256, 192)]))
        }
    return "/v1/completions", body | {
        "prompt": random_tokens(2 * tokens + seed % 29, seed, below=20000)
    }


def send(server: Server, request: Request) -> tuple[list[int], list[float]]:
    """The tokens, and the gaps between them."""
    tokens, times = [], []
    with server.http.stream("POST", request[0], json=request[1]) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {") and (
                new := json.loads(line[6:])["choices"][0].get("token_ids")
            ):
                tokens += new
                times.append(time.perf_counter())
    return tokens, [b - a for a, b in itertools.pairwise(times)]


def load(server: Server, requests: list[Request], clients: int = CLIENTS) -> Turn:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens, gaps = zip(*pool.map(lambda request: send(server, request), requests), strict=True)
    return Turn(time.perf_counter() - start, list(tokens), list(itertools.chain(*gaps)))


def memory_growth(server: Server) -> str:
    sizes, processes = [], psutil.Process(server.process.pid).children(recursive=True)
    for first in range(10**6, 10**6 + 2000, 500):
        load(
            server,
            [make_request(SMOLLM, seed, 2) for seed in range(first, first + 500)],
            clients=32,
        )
        sizes.append(sum(process.memory_info().rss for process in processes))
    return ", ".join(f"{size / sizes[0]:.3f}" for size in sizes)


def take_turn(server: Server, requests: list[Request]) -> Turn:
    """To the budget, one turn follows the last at once, as under a load that never ends."""
    server.rpc("restart_the_budgets_clock")
    turn = load(server, requests)
    server.rpc("stop_the_budgets_clock")
    return turn


@contextlib.contextmanager
def frozen(server: Server) -> Iterator[None]:
    """Or shadow mode would finish its work in the other server's turn."""
    first = psutil.Process(server.process.pid)
    processes = [first, *first.children(recursive=True)]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def interval(off: Sequence[float], on: Sequence[float]) -> str:
    """The ratio of the total times, and its 95% interval from resampling pairs of rounds."""
    chance = random.Random(0)
    pairs = list(zip(off, on, strict=True))
    ratios = []
    for _ in range(4000):
        drawn_off, drawn_on = zip(*chance.choices(pairs, k=len(pairs)), strict=True)
        ratios.append(sum(drawn_off) / sum(drawn_on))
    cuts = statistics.quantiles(ratios, n=40)
    return f"{sum(off) / sum(on):.3f} ({cuts[0]:.3f} to {cuts[-1]:.3f})"


def measure(model: str, folder: Path, rounds: int, with_memory: bool) -> list[str]:
    # In float32, so that tokens do not depend on which requests happen to share a step.
    flags = [
        "--plugin",
        "vllm_toy",
        "--dtype",
        "float32",
        "--max-model-len",
        512,
        "--kv-cache-memory-bytes",
        2**28,
    ]
    if model == SMOLVLM:
        flags += ["--mm-processor-kwargs", {"do_image_splitting": False}]
    per_round = CLIENTS // 2 if model == SMOLVLM else CLIENTS
    with (
        serve(model, folder / "off.log", *flags) as off,
        serve(model, folder / "on.log", *flags, "--toy-shadow", folder / "trace") as on,
    ):
        results: dict[Server, list[Turn]] = {off: [], on: []}
        for server in results:
            server.rpc("stop_the_budgets_clock")
        for index in range(WARM_UP_ROUNDS + rounds):
            requests = [make_request(model, index * per_round + n, 24) for n in range(per_round)]
            for server, other in ((off, on), (on, off))[:: -1 if index % 2 else 1]:
                with frozen(other):
                    results[server].append(take_turn(server, requests))
        on.rpc("restart_the_budgets_clock")
        summary = summarise(load_trace(folder / "trace"))
        has_memory = with_memory and model == SMOLLM
        memory = [memory_growth(server) if has_memory else "-" for server in (on, off)]
    (slow_off, tokens_off, gaps_off), (slow_on, tokens_on, gaps_on) = (
        zip(*results[server][WARM_UP_ROUNDS:], strict=True) for server in (off, on)
    )
    same = [
        a == b
        for a, b in zip(itertools.chain(*tokens_off), itertools.chain(*tokens_on), strict=True)
    ]
    p99_off, p99_on = (
        statistics.quantiles(itertools.chain(*gaps), n=100)[-1] for gaps in (gaps_off, gaps_on)
    )
    covered = defaultdict(list)
    for each in summary.layers:
        phases = 1 if each.layer.kind == "vision" else 2
        covered[each.layer.kind].append(
            len(each.head_ratios) == each.num_heads and len(each.phases) == phases
        )
    return [
        ratio(slow_off, slow_on),
        interval(slow_off, slow_on),
        f"{p99_on / p99_off:.3f}",
        f"{sum(same)}/{len(same)}",
        f"{summary.checks:,} ({summary.verdict})",
        ", ".join(f"{sum(layers)}/{len(layers)} {kind}" for kind, layers in covered.items()),
        *memory,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=48)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--memory", action="store_true", help="also serve 2,000 more requests")
    args = parser.parse_args()
    columns = []
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(MODELS[name], Path(folder), args.rounds, args.memory))
    names = [
        "Throughput, on over off: median round (range)",
        "The same over all rounds (95% interval)",
        "p99 inter-token latency, on over off",
        "Requests with identical tokens",
        "Checks made",
        "Layers covered in every head and phase",
        "Memory after 500, 1,000, 1,500 and 2,000 more requests",
        "The same with shadow off",
    ]
    print_hardware()
    print_table(["", *args.models], list(zip(names, *columns, strict=True)))


if __name__ == "__main__":
    main()
