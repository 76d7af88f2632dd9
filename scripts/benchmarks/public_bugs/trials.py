"""Runs trials, each engine in a process of its own, and appends their results to a file."""

import contextlib
import json
import multiprocessing
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import vllm_toy
from scripts.benchmarks.public_bugs import engines, proofs
from scripts.benchmarks.public_bugs.case import Bed, Case, Patch, Setup, unchanged
from scripts.benchmarks.public_bugs.catalogue import ENTRIES

OUTPUTS = "the outputs"


@dataclass(frozen=True)
class Trial:
    """One engine in one state: a case's faulty one, its sound twin, or a sound run."""

    name: str
    setup: Setup
    patch: Patch = unchanged
    is_patched_at_start: bool = False
    case: Case | None = None
    # The first trial of the catalogue with the same engine in the same state, if this is a twin.
    same_as: str | None = None

    @property
    def engine(self) -> tuple[Setup, Patch]:
        return self.setup, self.patch if self.is_patched_at_start else unchanged


@dataclass
class Result:
    name: str
    same_as: str | None = None
    error: str | None = None
    proof: Any = None
    verdict: str | None = None  # None if only the proof was asked for.
    # The finding of each part with a bug, in the order of a request's path. `OUTPUTS` comes last.
    wrong: dict[str, str] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)
    # The rules of `peers.py` that fail, on ordinary prompts and on the proof's.
    failed_rules: list[str] | None = None
    failed_rules_on_proof: list[str] | None = None
    seconds: float = 0.0


def twin_name(name: str) -> str:
    return f"{name} (twin)"


def trials_of(name: str) -> list[Trial]:
    """A case's sound twin, and its faulty engine."""
    cases = {each: entry.case for each, entry in ENTRIES.items() if entry.case is not None}
    case = cases[name]
    setup, fix, at_start = _twin_of(case)
    first = next(each for each, other in cases.items() if _twin_of(other) == _twin_of(case))
    return [
        Trial(twin_name(name), setup, fix, at_start, case, same_as=twin_name(first)),
        Trial(name, case.setup, case.fault, case.planted_at_start, case),
    ]


def _twin_of(case: Case) -> tuple[Setup, Patch, bool]:
    return case.twin or case.setup, case.fix, case.planted_at_start and case.fix is not unchanged


def read(path: Path) -> dict[str, Result]:
    lines = path.read_text().splitlines() if path.exists() else []
    results = (Result(**json.loads(line)) for line in lines)
    return {result.name: result for result in results}


def pending(trials: Sequence[Trial], path: Path, only_proofs: bool) -> list[Trial]:
    done = {x.name for x in read(path).values() if only_proofs or x.verdict or x.error}
    return [trial for trial in trials if trial.name not in done]


def run(trials: Sequence[Trial], path: Path, only_proofs: bool) -> None:
    """Run the trials that `path` has no result for. All are for the bed of this process."""
    while left := pending(trials, path, only_proofs):
        together = [trial for trial in left if trial.engine == left[0].engine]
        together.sort(key=lambda trial: trial.same_as is None)  # The twins go first.
        process = multiprocessing.get_context("fork").Process(
            target=_on_one_engine, args=(together, path, only_proofs)
        )
        process.start()
        process.join()
        if len(pending(trials, path, only_proofs)) == len(left):
            error = f"The engine's process ended with code {process.exitcode}."
            _append(Result(together[0].name, error=error), path)


def _append(result: Result, path: Path) -> None:
    with path.open("a") as file:
        file.write(json.dumps(asdict(result)) + "\n")
    blame = f" in {', '.join(result.wrong)}" if result.wrong else ""
    words = result.error or f"{result.verdict or 'proof sent'}{blame}"
    print(f"{result.name}: {words} ({result.seconds:.0f} s)", flush=True)


def _on_one_engine(trials: Sequence[Trial], path: Path, only_proofs: bool) -> None:
    """Run trials until one leaves the engine in doubt. The rest then get a new one."""
    setup, at_start = trials[0].engine
    with contextlib.ExitStack() as stack:
        llm = None
        for trial in trials:
            result = Result(trial.name, trial.same_as)
            start = time.monotonic()
            try:
                if llm is None:
                    stack.enter_context(at_start(None))
                    llm = stack.enter_context(engines.started(setup))
                with (unchanged if trial.is_patched_at_start else trial.patch)(llm):
                    _measure(llm, trial, result, read(path), only_proofs)
            except Exception as error:
                traceback.print_exc()
                result.error = f"{type(error).__name__}: {error}"[:300]
            result.seconds = round(time.monotonic() - start, 1)
            _append(result, path)
            if result.error or trial is trials[-1] or not _is_cured(llm, trial, read(path)):
                return


def _prove(llm: Any, case: Case) -> Any:
    engines.forget(llm)
    return json.loads(json.dumps(case.proof(llm)))


def _is_cured(llm: Any, trial: Trial, results: dict[str, Result]) -> bool:
    """Whether a fault that was taken out has left nothing behind, such as NaN in the cache."""
    case = trial.case
    if llm.llm_engine.has_unfinished_requests():
        return False
    if case is None or case.fault is unchanged or trial.patch is not case.fault:
        return True
    twin = results.get(twin_name(trial.name))
    if twin is None or trial.is_patched_at_start:
        return False
    return not proofs.differ(_prove(llm, case), twin.proof, case.tolerance)


def _measure(
    llm: Any, trial: Trial, result: Result, earlier: dict[str, Result], only_proofs: bool
) -> None:
    from scripts.benchmarks.public_bugs import peers  # It imports vLLM.

    if trial.case is not None:
        with peers.noting_batches(llm) as batches:
            result.proof = _prove(llm, trial.case)
    if only_proofs:
        return
    alike = (x for x in earlier.values() if x.verdict and x.same_as and x.same_as == trial.same_as)
    if same := next(alike, None):
        for name in ("verdict", "wrong", "unchecked", "failed_rules"):
            setattr(result, name, getattr(same, name))
    else:
        engines.forget(llm)
        report = vllm_toy.verify(llm)
        result.verdict = str(report.verdict)
        findings = {part.name: part.finding for part in report.parts} | {OUTPUTS: report.outputs}
        result.wrong = {name: str(x) for name, x in findings.items() if x.verdict == "bug"}
        result.unchecked = [each.sentence for each in report.unchecked]
    if trial.case is not None:
        try:
            if result.failed_rules is None:
                result.failed_rules = peers.failed_rules(llm, is_slow=trial.setup.bed == Bed.CUDA)
            result.failed_rules_on_proof = peers.failed_rules(llm, batches)
        except Exception:  # The tables count the cases on which the rules could not run.
            traceback.print_exc()
