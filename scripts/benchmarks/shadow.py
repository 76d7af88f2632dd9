"""What shadow mode costs at its default budget: pairs of servers get the same load in turn."""

import argparse
import contextlib
import itertools
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from scripts.benchmarks.measuring import print_hardware, print_table
from tests.support.checkpoints import SMOLLM, SMOLVLM
from tests.support.engines import Server, serve
from tests.support.inputs import messages, noise_images, random_tokens
from vllm_toy import load_trace
from vllm_toy.results.summary import Summary, summarise

CLIENTS = 8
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


class Round(NamedTuple):
    off: Turn
    on: Turn


class Pair(NamedTuple):
    """What one pair of servers showed."""

    rounds: list[Round]
    summary: Summary
    memory: list[str]


def throughput(rounds: Sequence[Round]) -> float:
    return sum(x.off.seconds for x in rounds) / sum(x.on.seconds for x in rounds)


def slow_gap(rounds: Sequence[Round]) -> float:
    """The 99th percentile of the time between tokens, on over off."""
    off = np.percentile([gap for x in rounds for gap in x.off.gaps], 99)
    return float(np.percentile([gap for x in rounds for gap in x.on.gaps], 99) / off)


def pooled(pairs: Sequence[Pair], figure: Callable[[Sequence[Round]], float]) -> str:
    """The figure over all rounds, a 95% interval, and each pair's own figure.

    Pairs differ by more than their rounds suggest, so both are resampled.
    """
    chance = random.Random(0)
    drawn = []
    for _ in range(2000):
        chosen = chance.choices(pairs, k=len(pairs))
        drawn.append(figure([x for p in chosen for x in chance.choices(p.rounds, k=len(p.rounds))]))
    low, high = np.percentile(drawn, [2.5, 97.5])
    whole = figure([x for pair in pairs for x in pair.rounds])
    each = ", ".join(f"{figure(pair.rounds):.3f}" for pair in pairs)
    return f"{whole:.3f} ({low:.3f} to {high:.3f}); {each}"


@contextlib.contextmanager
def two_servers(model: str, folder: Path) -> Iterator[tuple[Server, Server]]:
    """Start one without shadow mode and one with it, at the same time."""
    # In float32, so that tokens do not depend on which requests happen to share a step.
    flags = ["--plugin", "vllm_toy", "--dtype", "float32", "--max-model-len", 512]
    flags += ["--kv-cache-memory-bytes", 2**28]
    if model == SMOLVLM:
        flags += ["--mm-processor-kwargs", {"do_image_splitting": False}]
    off = serve(model, folder / "off.log", *flags)
    on = serve(model, folder / "on.log", *flags, "--toy-shadow", folder / "trace")
    with contextlib.ExitStack() as running:
        with ThreadPoolExecutor(2) as pool:
            starts = [pool.submit(running.enter_context, server) for server in (off, on)]
        yield starts[0].result(), starts[1].result()


def measure(model: str, number: int, phase: float, num_rounds: int, with_memory: bool) -> Pair:
    """Measure one pair. `phase` is how much of the time between two whole-model passes is left."""
    per_round = CLIENTS // 2 if model == SMOLVLM else CLIENTS
    seeds = itertools.count(number * 10**4)

    def fresh_requests() -> list[Request]:
        return [make_request(model, next(seeds), 24) for _ in range(per_round)]

    def play(is_off_first: bool) -> Round:
        requests = fresh_requests()
        turns = {}
        for server, other in ((off, on), (on, off))[:: 1 if is_off_first else -1]:
            with frozen(other):
                turns[server] = take_turn(server, requests)
        return Round(turns[off], turns[on])

    with tempfile.TemporaryDirectory() as folder, two_servers(model, Path(folder)) as (off, on):
        for server in (off, on):
            server.rpc("stop_the_budgets_clock")
        play(is_off_first=True)  # The first checks belong to the start, which `short_job` times.
        on.rpc("vllm_toy_flush")
        on.rpc("forgive_the_budgets_debts", "0")
        take_turn(on, fresh_requests())  # It has an ordinary pass.
        on.rpc("forgive_the_budgets_debts", str(phase))
        rounds = [play(is_off_first=(number + index) % 2 == 0) for index in range(num_rounds)]
        on.rpc("restart_the_budgets_clock")
        summary = summarise(load_trace(Path(folder, "trace")))
        memory = [memory_growth(server) if with_memory else "-" for server in (on, off)]
    return Pair(rounds, summary, memory)


def coverage(summary: Summary) -> str:
    covered = defaultdict(list)
    for each in summary.layers:
        phases = 1 if each.layer.kind == "vision" else 2
        covered[each.layer.kind].append(
            len(each.head_ratios) == each.num_heads and len(each.phases) == phases
        )
    return ", ".join(f"{sum(layers)}/{len(layers)} {kind}" for kind, layers in covered.items())


def column(pairs: Sequence[Pair]) -> list[str]:
    rounds = [x for pair in pairs for x in pair.rounds]
    same = [a == b for x in rounds for a, b in zip(x.off.answers, x.on.answers, strict=True)]
    return [
        pooled(pairs, throughput),
        pooled(pairs, slow_gap),
        f"{sum(same)}/{len(same)}",
        "; ".join(f"{pair.summary.checks:,} ({pair.summary.verdict})" for pair in pairs),
        "; ".join(coverage(pair.summary) for pair in pairs),
        *pairs[-1].memory,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3, help="of servers")
    parser.add_argument("--rounds", type=int, default=16, help="for each pair")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--memory", action="store_true", help="also serve 2,000 more requests")
    args = parser.parse_args()
    columns = []
    for model in (MODELS[name] for name in args.models):
        with_memory = args.pairs - 1 if args.memory and model == SMOLLM else None
        # A pair sees only a pass or two, so the pairs begin at evenly spaced points between two.
        pairs = [
            measure(model, x, (x + 0.5) / args.pairs, args.rounds, x == with_memory)
            for x in range(args.pairs)
        ]
        columns.append(column(pairs))
    names = [
        "Throughput, on over off: all pairs (95% interval); each pair",
        "The same for the 99th percentile of the time between tokens",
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
