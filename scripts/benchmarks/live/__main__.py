"""python -m scripts.benchmarks.live [cost] [detection] [sound] [--compiled]"""

import argparse
import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from scripts.benchmarks.live import cpu_time, detection
from scripts.benchmarks.live.load import Load, saturated
from scripts.benchmarks.measuring import print_hardware, print_table
from vllm_toy.oracle.modules.judge import LIVE
from vllm_toy.results.summary import summarise
from vllm_toy.settings import DEFAULT_BUDGET
from vllm_toy.trace.control import CONTROL, Control
from vllm_toy.trace.reader import load_trace
from vllm_toy.trace.schema import to_line

_WARM_UP_SECONDS = 20
_MARKS = (100, 200, 500, 1000, 3000, 10000)
_DEPTHS = 30


def _set_budget(load: Load, budget: float) -> None:
    control = Control(budget=budget, time=time.time())
    Path(load.trace, CONTROL).write_bytes(to_line(control))
    while load.status.control != control.time:
        load.step()


def _cost(load: Load, seconds: float) -> None:
    rows = []
    for budget in (DEFAULT_BUDGET, 0.01):
        _set_budget(load, budget)
        load.serve_for(_WARM_UP_SECONDS)
        shares = [x / budget for x in cpu_time.shares(load, seconds * (budget / 0.01) ** -0.5)]
        rows.append([str(budget), *(f"{x:.2f}" for x in (sum(shares), *shares))])
    print_table(["Budget", "CPU time over it", "In hooks", "In threads", "In the process"], rows)
    _set_budget(load, DEFAULT_BUDGET)


def _curve(name: str, found: Sequence[int | None]) -> list[str]:
    tokens = [math.inf if x is None else x for x in found]
    print(name, tokens, flush=True)
    within = [str(sum(x <= mark for x in tokens)) for mark in _MARKS]
    return [name, str(len(tokens)), f"{statistics.median(tokens):,.0f}", *within]


def _pass_cost(load: Load) -> float:
    """The debt that a sound pass leaves, at most: the time since the last one, at its rate."""
    ends = []
    for _ in range(2):
        judged = load.status.part_tokens
        load.tokens_until(lambda judged=judged: load.status.part_tokens > judged, 10**6)
        ends.append(time.monotonic())
    return (ends[1] - ends[0]) * load.session._context.budget._rates["model"]


def _detection(load: Load, trials: int) -> None:
    # A fresh layer for each trial, since a known bug makes sweeps less keen on its layer.
    depths = load.chance.sample(range(_DEPTHS), _DEPTHS)
    pass_cost = _pass_cost(load)
    rows = []
    for name, fault, count in (
        ("Decode scale x 8", detection.decode_scale(8), trials),
        ("Decode scale x 1.2", detection.decode_scale(1.2), trials),
        ("Decode scale x 8 in one request of 50", detection.decode_scale(8, 50), trials // 2),
    ):
        found = [
            detection.in_attention(load, fault, depths.pop(), _MARKS[-1]) for _ in range(count)
        ]
        rows.append(_curve(name, found))
    depths = load.chance.sample(range(_DEPTHS), trials)
    fault = detection.mlp_gain(1.05)
    found = [detection.in_a_part(load, fault, x, _MARKS[-1], pass_cost) for x in depths]
    rows.append(_curve("MLP x 1.05", found))
    print_table(["Fault", "Trials", "Median", *(f"By {mark:,}" for mark in _MARKS)], rows)
    blamed = detection.blamed_parts(load)
    planted = {f"model.layers.{depth}.mlp" for depth in depths}
    print(f"Blamed: {len(blamed & planted)} of those MLPs, and {sorted(blamed - planted)}")


def _sound(load: Load, tokens: int) -> None:
    _set_budget(load, 0.1)
    load.step()  # It takes effect as a step begins.
    rates = load.session._context.budget._rates
    rates["model"] = rates["spare"] = 2.0  # More than a budget can give, so that it never rests.
    size = load.session.model_check._pass_size
    load.session.model_check._pass_size = size._replace(tokens=max(16, size.tokens))
    while load.status.part_tokens < tokens:
        load.step()
    load.session.model_check._pass_size = size
    load.worker.vllm_toy_flush()
    summary = summarise(load_trace(load.trace))
    worst = max(summary.parts, key=lambda part: part.budget_ratio)
    print(
        f"{load.status.part_tokens:,} tokens in {len(summary.parts)} parts: "
        f"{load.status.part_verdicts}. The worst was {LIVE.row * worst.budget_ratio:.2f} times "
        f"its noise, in {worst.name}. Attention: {summary.rows:,} rows, {load.status.verdicts}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="+", choices=("cost", "detection", "sound"))
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--trials", type=int, default=10, choices=range(2, 13), metavar="2..12")
    parser.add_argument("--seconds", type=float, default=120, help="of serving at a budget of 0.01")
    parser.add_argument("--tokens", type=int, default=10_000, help="to check in a sound run")
    args = parser.parse_args()
    print_hardware()
    with saturated(DEFAULT_BUDGET, args.compiled, args.dtype) as load:
        load.serve_for(_WARM_UP_SECONDS)
        began = time.monotonic()
        before = load.tokens
        if "sound" in args.what:
            _sound(load, args.tokens)
            _set_budget(load, DEFAULT_BUDGET)
        if "cost" in args.what:
            _cost(load, args.seconds)
        if "detection" in args.what:
            _detection(load, args.trials)
        rate = (load.tokens - before) / (time.monotonic() - began)
        print(f"{rate:.0f} generated tokens a second; {load.status.errors} errors.")


if __name__ == "__main__":
    main()
