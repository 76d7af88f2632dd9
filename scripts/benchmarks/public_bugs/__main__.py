"""Public wrong-output bugs and their sound twins, under `verify` and under vLLM's own rules.

    python -m scripts.benchmarks.public_bugs [--held-out | --development] [NAME...]

Each trial is printed as it ends, and the tables come last. The exit code is 1 if a trial had an
error or a fault was not live. What `verify` misses does not change it.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.benchmarks.public_bugs import tables, trials
from scripts.benchmarks.public_bugs.case import Bed
from scripts.benchmarks.public_bugs.catalogue import ENTRIES
from scripts.benchmarks.public_bugs.sound import sound_trials
from vllm_toy.ops import native

_SCRIPTS = Path(__file__).parents[2]
# Each engine's process inherits these imports, which would take longer than its start.
_IMPORTED_ONCE = (
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "transformers.modeling_utils",
    "vllm_toy.verification.api",
    f"{__package__}.peers",
)
_WORKERS = {
    Bed.HOST: ("vllm_toy.host.worker", "vllm.model_executor.models.llama"),
    Bed.CUDA: ("cuda_bed.worker", "vllm.v1.worker.gpu.model_runner"),
    Bed.GAUDI: (),
}


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="only these bugs")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--held-out", action="store_true", help="only the bugs that were set aside")
    which("--development", action="store_true", help="only the others")
    which("--sound", type=int, metavar="N", help="no bugs, but N sound engines")
    add("--proofs", action="store_true", help="only show that each fault is live")
    add("--results", type=Path, metavar="FILE", help="append to this file, and skip what it has")
    add("--tables", action="store_true", help="run nothing, and print what --results has")
    add("--bed", type=Bed, choices=list(Bed), help="run only the engines of this bed")
    add("--shard", default="1/1", metavar="I/N", help="run only every Nth engine, from the Ith")
    add("--inside", type=Bed, help=argparse.SUPPRESS)  # The bed that this process is on.
    args = parser.parse_args(arguments)
    if unknown := [name for name in args.names if name not in ENTRIES]:
        parser.error(f"no bug is named {', '.join(unknown)}")
    index, _, count = args.shard.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        parser.error(f"--shard takes I/N, with I from 1 to N, not {args.shard}")
    args.shard = slice(int(index) - 1, None, int(count))
    return args


def _chosen(args: argparse.Namespace) -> tuple[list[str], list[trials.Trial]]:
    """The names to report on, and this shard's trials."""
    if args.sound is not None:
        chosen = sound_trials(args.sound)
        names = [trial.name for trial in chosen]
    else:
        left_out = {True: args.development, False: args.held_out}
        names = [x for x in args.names or ENTRIES if not left_out[ENTRIES[x].is_held_out]]
        chosen = [trial for x in names if ENTRIES[x].case for trial in trials.trials_of(x)]
    setups = []
    for trial in chosen:
        if trial.setup not in setups:
            setups.append(trial.setup)
    return names, [trial for trial in chosen if trial.setup in setups[args.shard]]


def _run_here(chosen: list[trials.Trial], bed: Bed, path: Path, only_proofs: bool) -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    for module in (*_IMPORTED_ONCE, *_WORKERS[bed]):
        importlib.import_module(module)
    if bed == Bed.HOST:
        native.library()  # Else each engine compiles it.
    trials.run(chosen, path, only_proofs)


def main(arguments: list[str]) -> int:
    args = _parse(arguments)
    names, chosen = _chosen(args)
    if args.inside:
        here = [trial for trial in chosen if trial.setup.bed == args.inside]
        _run_here(here, args.inside, args.results, args.proofs)
        return 0
    has_run = True
    with tempfile.TemporaryDirectory() as folder:
        path = args.results or Path(folder, "results.jsonl")
        for bed in [] if args.tables else [args.bed] if args.bed else Bed:
            here = trials.pending([x for x in chosen if x.setup.bed == bed], path, args.proofs)
            if here and bed == Bed.HOST:
                _run_here(here, bed, path, args.proofs)
            elif here:
                command = [_SCRIPTS / f"{bed}_bed.sh", "python", "-m", __package__, *arguments]
                inside = ["--inside", bed, "--results", path]
                has_run &= subprocess.run([*command, *inside], check=False).returncode == 0
        show = tables.print_cases if args.sound is None else tables.print_sound_runs
        print()
        return 0 if show(names, trials.read(path)) and has_run else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
