"""Prints how often our verdict and other rules reject sound, coarse and faulty kernels."""

import argparse
import collections
import itertools
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.progress import track

from scripts.benchmarks.measuring import print_hardware, print_table
from scripts.benchmarks.verdicts import activations, trials
from scripts.benchmarks.verdicts.trials import GROUPS, OUR_BUG, Outcome, Source, Suite

Outcomes = dict[str, list[Outcome]]  # By group.


def _share(flags: Iterable[bool]) -> str:
    flags = list(flags)
    return f"{sum(flags)}/{len(flags)} ({sum(flags) / max(1, len(flags)):.1%})"


def is_named(outcome: Outcome) -> bool:
    return bool(set(outcome.fault.causes) & set(outcome.finding.causes[:2]))


def is_misnamed(outcome: Outcome) -> bool:
    """Whether a cause other than the planted one is stated firmly."""
    finding = outcome.finding
    if finding.verdict != "bug" or finding.causes[0] in (*outcome.fault.causes, "unexplained"):
        return False
    return finding.evidence[0].startswith("Cause")


def _print_rules(outcomes: Outcomes) -> None:
    rows = []
    for rule in outcomes["sound"][0].alarms:
        rows.append([rule, *(_share(o.alarms[rule] for o in outcomes[group]) for group in GROUPS)])
    print_table(["Alarms", *GROUPS], rows)


def _print_faults(faulty: list[Outcome], suite: Suite) -> None:
    subsets = {
        "kinds named by fitting": [o for o in faulty if o.fault in suite.fitted_faults],
        "other kinds": [o for o in faulty if o.fault in suite.other_faults],
        "in a sound kernel": [o for o in faulty if o.kernel in suite.fine],
        "in a coarse kernel": [o for o in faulty if o.kernel in suite.coarse],
    }
    by_dtype = collections.defaultdict(list)
    by_fault = collections.defaultdict(list)
    for outcome in faulty:
        by_dtype[outcome.dtype].append(outcome)
        by_fault[outcome.fault.name].append(outcome)

    rows = []
    for name, subset in (subsets | by_dtype | dict(sorted(by_fault.items()))).items():
        caught = _share(o.alarms[OUR_BUG] for o in subset)
        named = _share(is_named(o) for o in subset if o.fault.causes)
        has_name = any(o.fault.causes for o in subset)
        misnamed = _share(is_misnamed(o) for o in subset)
        rows.append([name, caught, named if has_name else "-", misnamed])
    print_table(["Faults", "`bug`", "Cause among the first two", "Another stated firmly"], rows)


def run(source: Source, num_cases: int) -> Outcomes:
    outcomes = {}
    for group in GROUPS:
        count = num_cases if group == "faulty" else num_cases // 2
        drawn = itertools.islice(source.trials(group), count)
        shown = track(drawn, group, count, console=Console(file=sys.stderr), transient=True)
        outcomes[group] = [trials.judge(trial) for trial in shown]
    return outcomes


def report(source: Source, outcomes: Outcomes) -> None:
    print("Single decode rows in bfloat16\n" if source.decode else "Calls of any shape and dtype\n")
    _print_rules(outcomes)
    _print_faults(outcomes["faulty"], source.suite)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases", type=int, default=1000, help="faulty cases; half as many are sound, and coarse"
    )
    parser.add_argument(
        "--held-out",
        action="store_true",
        help="use the models, kernels and faults that nothing was tuned on",
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    names = activations.HELD_OUT if args.held_out else activations.TUNING
    suite = trials.HELD_OUT if args.held_out else trials.TUNING
    models = [activations.record(name) for name in names.values()]
    print_hardware()
    print(f"Activations: {', '.join(names)}\n")
    for decode in (False, True):
        source = Source(models, suite, decode, args.seed)
        report(source, run(source, args.cases))


if __name__ == "__main__":
    main()
