"""Sound and faulty engines on the host platform, under `verify` and under the top-five rule.

    python -m scripts.benchmarks.whole_model [--compiled BACKEND] [FAMILY...]

Each run is printed as it ends, and the tables come last.
"""

import argparse
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import vllm_toy
from scripts.benchmarks.measuring import print_hardware, print_table
from scripts.benchmarks.whole_model.catalogue import (
    DEVELOPMENT,
    HELD_OUT,
    WITHOUT_A_PATH,
    Fault,
    compiled_faults_for,
    faults_for,
)
from scripts.benchmarks.whole_model.planting import PLANTER, planted
from scripts.benchmarks.whole_model.top_five import TopFive
from tests.support import checkpoints
from tests.support.in_process import in_process
from vllm_toy.results.report import Report

# Faults are planted in the first.
_SETUPS = (
    *(("bfloat16", seed) for seed in (0, 1, 2)),
    *(("float16", seed) for seed in (3, 4)),
    *(("float32", seed) for seed in (5, 6)),
)


class Outcome(NamedTuple):
    family: str
    fault: Fault | None
    found: Report
    passes_top_five: bool

    @property
    def is_blamed_rightly(self) -> bool:
        first = self.found.first
        if self.fault is None or first is None:
            return False
        # On vLLM's Transformers back end, "model" stands for the family's own prefix.
        return first.name.replace(f"{self.family}.", "model.") == self.fault.part

    @property
    def is_in_the_right_layer(self) -> bool:
        """All that follows the last layer counts as one more."""
        first = self.found.first
        if self.fault is None or first is None:
            return False
        return re.findall(r"\.(\d+)", first.name) == re.findall(r"\.(\d+)", self.fault.part)

    @property
    def has_unchecked_parts(self) -> bool:
        return any(part.finding.verdict == "unchecked" for part in self.found.parts)

    def __str__(self) -> str:
        first = self.found.first
        planted = "sound" if self.fault is None else f"{self.fault.kind} in {self.fault.part}"
        blame = "" if first is None else f" in {first.name} ({', '.join(first.finding.causes)})"
        peer = "passes" if self.passes_top_five else "fails"
        setup = f"{self.family}, {self.found.dtype}, {planted}"
        return f"{setup}: {self.found.verdict}{blame}; top five {peer}"


def _try(llm: Any, family: str, fault: Fault | None, peer: TopFive) -> Outcome:
    outcome = Outcome(family, fault, vllm_toy.verify(llm, quick=True), peer.passes(llm))
    print(outcome, flush=True)
    return outcome


def _outcomes(
    family: str, folder: Path, dtype: str, seed: int, backend: str | None
) -> Iterator[Outcome]:
    if family == "llava":
        checkpoints.write_pixtral_hf(folder, family, seed)
    else:
        checkpoints.write_decoder(folder, family, seed)
    if (family, dtype) == ("gemma3", "float16"):  # vLLM refuses it.
        dtype = "bfloat16"
    peer = TopFive(folder, dtype)
    options: dict[str, object] = {"max_num_batched_tokens": 160, "worker_extension_cls": PLANTER}
    if backend is not None:
        options["compilation_config"] = {"mode": 3, "backend": backend}
    with in_process(folder, dtype=dtype, enforce_eager=backend is None, **options) as llm:
        yield _try(llm, family, None, peer)
        if (dtype, seed) != _SETUPS[0]:
            return
        draw = faults_for if backend is None else compiled_faults_for
        for fault in draw(llm.collective_rpc("module_paths")[0], seed=family):
            with planted(llm, fault.kind, fault.path) as applies:
                if applies:
                    yield _try(llm, family, fault, peer)


def _print_tables(outcomes: Sequence[Outcome]) -> None:
    groups = [[x for x in outcomes if x.family in families] for families in (DEVELOPMENT, HELD_OUT)]

    def row(title: str, is_faulty: bool, counts: Callable[[Outcome], bool]) -> list[str]:
        runs = [[x for x in group if (x.fault is not None) == is_faulty] for group in groups]
        return [title, *(f"{sum(map(counts, group))} of {len(group)}" for group in runs)]

    rows = [
        row("Sound: `bug`", False, lambda x: x.found.verdict == "bug"),
        row("Sound: `precision_loss`", False, lambda x: x.found.verdict == "precision_loss"),
        row("Sound: some part `unchecked`", False, lambda x: x.has_unchecked_parts),
        row("Sound: fails the top-five rule", False, lambda x: not x.passes_top_five),
        row("Faulty: `bug`", True, lambda x: x.found.verdict == "bug"),
        row("Faulty: the right part comes first", True, lambda x: x.is_blamed_rightly),
        row("Faulty: the right layer comes first", True, lambda x: x.is_in_the_right_layer),
        row("Faulty: fails the top-five rule", True, lambda x: not x.passes_top_five),
    ]
    print_table(["Runs", "Development families", "Held-out families"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=[*DEVELOPMENT, *HELD_OUT])
    parser.add_argument(
        "--compiled",
        choices=("inductor", "eager"),
        metavar="BACKEND",
        help="plant gains of 5%% in engines that torch.compile has built with this back end",
    )
    args = parser.parse_args()
    print_hardware()
    outcomes: list[Outcome] = []
    for family in args.families:
        if args.compiled and family in WITHOUT_A_PATH:
            continue
        for dtype, seed in _SETUPS[:1] if args.compiled else _SETUPS:
            with tempfile.TemporaryDirectory() as folder:
                outcomes += _outcomes(family, Path(folder), dtype, seed, args.compiled)
    _print_tables(outcomes)


if __name__ == "__main__":
    main()
