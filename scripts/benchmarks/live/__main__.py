"""python -m scripts.benchmarks.live [cost] [attention] [parts] [sound] [--compiled] [--model]"""

import argparse
import collections
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from scripts.benchmarks.live import cpu_time, detection
from scripts.benchmarks.live.load import MODELS, Load, Wait, saturated
from scripts.benchmarks.measuring import print_hardware, print_table
from vllm_toy.oracle.modules.judge import LIVE
from vllm_toy.reference.layout import LOGITS
from vllm_toy.results.summary import summarise
from vllm_toy.settings import DEFAULT_BUDGET
from vllm_toy.trace.control import CONTROL, Control
from vllm_toy.trace.reader import load_trace
from vllm_toy.trace.schema import to_line

_WARM_UP_SECONDS = 20
_MARKS = (100, 200, 500, 1000, 3000, 10000)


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


def _print_curves(found: Mapping[str, Sequence[Wait]]) -> None:
    rows = []
    for name, waits in found.items():
        tokens, seconds = zip(*waits, strict=True)
        print(name, [f"{x.tokens:,} in {x.seconds:.1f} s" for x in waits], flush=True)
        medians = [f"{statistics.median(seconds):.1f}", f"{statistics.median(tokens):,.0f}"]
        within = [str(sum(x <= mark for x in tokens)) for mark in _MARKS]
        rows.append([name, str(len(waits)), *medians, *within])
    marks = (f"By {mark:,}" for mark in _MARKS)
    print_table(["Fault", "Trials", "Median seconds", "Median tokens", *marks], rows)


def _fresh_depths(load: Load) -> Iterator[int]:
    """Every layer before any again, since a known bug makes sweeps less keen on its layer."""
    return itertools.cycle(load.chance.sample(range(len(load.layers)), len(load.layers)))


def _attention(load: Load, trials: int) -> None:
    depths = _fresh_depths(load)
    found = {}
    for name, fault, count in (
        ("Decode scale x 8", detection.decode_scale(8), trials),
        ("Decode scale x 1.2", detection.decode_scale(1.2), trials),
        ("Decode scale x 8 in one request of 50", detection.decode_scale(8, 50), trials // 2),
    ):
        found[name] = [
            detection.in_attention(load, fault, next(depths), _MARKS[-1]) for _ in range(count)
        ]
    _print_curves(found)


def _parts(load: Load, trials: int, with_logits: bool) -> None:
    """Trials begin at evenly spaced points between two passes."""
    faults = {"MLP x 1.05": (detection.mlp_gain(1.05), load.model.layers + ".{}.mlp")}
    if with_logits:
        faults["Logits x 1.1"] = (detection.logits_gain(1.1), LOGITS.name)
    detection.sound_pass(load)  # The first also measures the noise.
    depths = _fresh_depths(load)
    found = collections.defaultdict(list)
    planted = set()
    for (name, (fault, path)), trial in itertools.product(faults.items(), range(trials)):
        depth = next(depths)
        part = path.format(depth)
        planted.add(part)
        phase = (trial + 0.5) / trials
        found[name].append(detection.in_a_part(load, fault, depth, part, _MARKS[-1], phase))
    _print_curves(found)
    print(f"Blamed without a fault: {sorted(detection.blamed_parts(load) - planted)}")


def _sound(load: Load, tokens: int) -> None:
    _set_budget(load, 0.1)
    load.step()  # It takes effect as a step begins.
    rates = load.budget._rates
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
    parser.add_argument("what", nargs="+", choices=("cost", "attention", "parts", "sound"))
    parser.add_argument("--model", choices=MODELS, default="SmolLM2")
    parser.add_argument("--logits", action="store_true", help="with parts: also wrong logits")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--trials", type=int, default=10, choices=range(2, 13), metavar="2..12")
    parser.add_argument("--seconds", type=float, default=120, help="of serving at a budget of 0.01")
    parser.add_argument("--tokens", type=int, default=10_000, help="to check in a sound run")
    args = parser.parse_args()
    print_hardware()
    with saturated(MODELS[args.model], DEFAULT_BUDGET, args.compiled, args.dtype) as load:
        # The check of the whole model starts without savings, and so needs no time to spend them.
        load.serve_for(_WARM_UP_SECONDS if "attention" in args.what else 2)
        began = time.monotonic()
        before = load.tokens
        if "sound" in args.what:
            _sound(load, args.tokens)
            _set_budget(load, DEFAULT_BUDGET)
        if "cost" in args.what:
            _cost(load, args.seconds)
        if "attention" in args.what:
            _attention(load, args.trials)
        if "parts" in args.what:
            _parts(load, args.trials, args.logits)
        rate = (load.tokens - before) / (time.monotonic() - began)
        print(f"{rate:.0f} generated tokens a second; {load.status.errors} errors.")


if __name__ == "__main__":
    main()
