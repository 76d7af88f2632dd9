"""A public bug, and the case that reproduces it.

Each tracker has a package with two modules. `bugs.py` has `BUGS`, in the order in which they were
found, and `SKIPPED`, the addresses of reports with no known cause. `cases.py` has `CASES`, by the
bug's name. Every bed imports both, so a fault imports vLLM's modules only when it is planted.
"""

import contextlib
import enum
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Bug:
    name: str
    address: str  # Of the report or of its fix.
    symptom: str
    # What `verify` cannot judge yet, such as "LoRA". Such bugs are counted apart.
    waits_for: str | None = None


def is_held_out(number: int) -> bool:
    """Whether the bug at this place in a tracker's list, counted from 1, is held out."""
    return number % 5 in (2, 4)


class Method(enum.StrEnum):
    REAL = "real"  # The released code still has the bug.
    UNDONE = "undone"  # The real function is patched to behave as it did before the fix.
    IMITATED = "imitated"  # The faulty code cannot run here. Ours has its trigger and its effect.


class Bed(enum.StrEnum):
    HOST = "host"
    CUDA = "cuda"
    GAUDI = "gaudi"


@dataclass(frozen=True)
class Setup:
    """An engine. Cases whose setups are equal share it, and the run of their sound twin."""

    # A family of `checkpoints.py`, or a function that writes a checkpoint into an empty folder.
    checkpoint: str | Callable[[Path], None] = "llama"
    # Arguments of `vllm.LLM`, over `engines.DEFAULT_FLAGS`. In any string, "{model}" stands for the
    # checkpoint's folder, and "{scratch}" for an empty one.
    flags: Mapping[str, Any] = field(default_factory=dict)
    bed: Bed = Bed.HOST
    environment: Mapping[str, str] = field(default_factory=dict)


# Changes vLLM while its context lasts. The engine runs in this process, so `mock.patch` does. The
# argument is the `vllm.LLM`, or None if the case is `planted_at_start`.
Patch = Callable[[Any], AbstractContextManager[object]]


def unchanged(llm: Any) -> AbstractContextManager[object]:
    return contextlib.nullcontext()


@dataclass(frozen=True)
class Case:
    method: Method
    # The parts that it is right to name first, as `fnmatch` patterns. They are model-labelled.
    blame: Sequence[str]
    # A regular expression. A line of what was not checked names this bug's gap if it matches.
    gap: str
    # Sends the case's own requests to the `vllm.LLM`, and returns tokens, texts or numbers, in
    # nested lists. The fault is live if these differ from the sound twin's. See `proofs.py`.
    proof: Callable[[Any], Any]
    setup: Setup = field(default_factory=Setup)
    fault: Patch = unchanged
    # Real code needs no `fault`. Its sound twin has the fix patched in, or another setup, or both.
    fix: Patch = unchanged
    twin: Setup | None = None
    # Whether `fault` and `fix` must be in place before the engine starts. That costs an engine.
    planted_at_start: bool = False
    # Floats of the proof that are closer than this count as equal. A twin with another setup rounds
    # differently, and needs more.
    tolerance: float = 0.01
