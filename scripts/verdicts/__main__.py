"""Prints false alarms, faults caught and causes named, for our verdict and for other rules."""

import argparse
import collections
import sys
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import track

from scripts.measuring import print_hardware, print_table
from scripts.verdicts import activations, kernels, trials
from scripts.verdicts.trials import OURS, Outcome


def _share(flags: Iterable[bool]) -> str:
    flags = list(flags)
    return f"{sum(flags)}/{len(flags)} ({sum(flags) / max(1, len(flags)):.1%})"


def _causes_named(outcomes: Iterable[Outcome]) -> Iterator[bool]:
    for outcome in outcomes:
        if outcome.fault and outcome.fault.cause:
            yield outcome.fault.cause in outcome.finding.causes[:2]


def _print_rules(sound: list[Outcome], faulty: list[Outcome]) -> None:
    rows = []
    for dtype in ("all", "float32", "float16", "bfloat16"):
        clean = [o for o in sound if dtype in ("all", o.dtype)]
        broken = [o for o in faulty if dtype in ("all", o.dtype)]
        for rule in sound[0].alarms:
            false_alarms = _share(o.alarms[rule] for o in clean)
            caught = _share(o.alarms[rule] for o in broken)
            named = _share(_causes_named(broken)) if rule == OURS else "-"
            rows.append([dtype, rule, false_alarms, caught, named])
    print_table(["dtype", "Rule", "False alarms", "Faults caught", "Cause named"], rows)


def _print_missed(faulty: list[Outcome]) -> None:
    missed = collections.Counter()
    for o in faulty:
        if o.fault and not o.alarms[OURS]:
            kernel = "coarse" if o.kernel in kernels.COARSE else "fine"
            missed[o.fault.name, o.extent, o.dtype, kernel, o.finding.verdict] += 1
    rows = [[*key, str(count)] for key, count in sorted(missed.items())]
    print_table(["Missed fault", "Where", "dtype", "Kernel", "Verdict", "Cases"], rows)


def report(outcomes: list[Outcome]) -> None:
    sound = [o for o in outcomes if o.fault is None]
    faulty = [o for o in outcomes if o.counts]
    _print_rules(sound, faulty)
    fine = _share(o.finding.verdict == "rounding" for o in sound if o.kernel in kernels.FINE)
    print(f"Kernels with float32 logits that got `rounding`: {fine}")
    below = _share(o.alarms[OURS] for o in outcomes if o.fault and not o.counts)
    print(f"Faults below rounding, which do not count, called a bug all the same: {below}\n")
    _print_missed(faulty)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases", type=int, default=1500, help="sound cases, and faulty ones that count"
    )
    parser.add_argument(
        "--held-out", action="store_true", help="use the models that nothing was tuned on"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    names = activations.HELD_OUT if args.held_out else activations.TUNING
    models = [activations.record(name) for name in names.values()]
    sound = trials.sound(models, args.seed)
    faulty = trials.faulty(models, args.seed)
    outcomes = []
    for _ in track(range(args.cases), "Judging", console=Console(file=sys.stderr), transient=True):
        outcomes += [trials.judge(next(sound)), trials.judge(next(faulty))]
        while not outcomes[-1].counts:
            outcomes.append(trials.judge(next(faulty)))
    print_hardware()
    print(f"Activations: {', '.join(names)}\n")
    report(outcomes)


if __name__ == "__main__":
    main()
