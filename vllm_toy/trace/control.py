"""The control file, through which an operator pauses running workers or changes their budget.

Workers call `read_control`. `Controller` is the operator's side.
"""

import dataclasses
import os
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from vllm_toy.errors import InputError
from vllm_toy.settings import Budget, parse_values
from vllm_toy.trace.run import WorkerRun, is_running, start_of
from vllm_toy.trace.schema import MANIFEST, to_line

CONTROL = "control.json"
_MAX_BYTES = 4096
_POLL_SECONDS = 0.1
_TICK = 0.001


@dataclass(frozen=True)
class Control:
    """`control.json`. None leaves a setting as the server was started."""

    paused: bool = False
    budget: Budget | None = None
    requests: int | None = None  # As `shadow_requests`.
    # When it was written. A worker that started later ignores it, and follows its own flags.
    time: float = 0.0


def read_control(root: Path) -> Control | None:
    path = root / CONTROL
    try:
        with path.open("rb") as file:
            control = msgspec.json.decode(file.read(_MAX_BYTES), type=Control)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    parse_values({"shadow_budget": control.budget, "shadow_requests": control.requests})
    return control


@dataclass(frozen=True)
class ControlState:
    """What is in force, and which workers have followed it."""

    control: Control | None  # None if the workers follow their flags.
    workers: list[WorkerRun]  # Those of the newest start that is running, or else of the newest.

    @property
    def waiting(self) -> list[WorkerRun]:
        """The workers that have not taken up the control."""
        written = self.control.time if self.control else 0.0
        return [run for run in self.workers if run.status.control < written]

    @property
    def stopped(self) -> list[WorkerRun]:
        """The workers that are known to run no longer."""
        return [run for run in self.workers if is_running(run.path, run.manifest) is False]

    def started_with(self, setting: str) -> object:
        return self.workers[0].manifest.settings.get(setting)


class Controller:
    """Shows and changes the control file of a trace directory."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = Path(path).expanduser()
        self._paths = [run.path for run in _newest_launch(self._root)]

    def _workers(self) -> list[WorkerRun]:
        return [WorkerRun.open(path) for path in self._paths]

    def state(self) -> ControlState:
        workers = self._workers()
        control = read_control(self._root)
        if control is not None and control.time < _last_start(workers):
            control = None
        return ControlState(control, workers)

    def change(self, changes: Mapping[str, Any]) -> None:
        """Write new values for fields of `Control`. The others stay as they are in force."""
        workers = self._workers()
        _require_control(workers[0])
        try:
            before = self.state().control or Control()
        except InputError as error:
            if any(run.status.control for run in workers):  # Some of it may be in force.
                advice = "Delete it, and give every setting that you want to keep"
                raise InputError(f"{error}. {advice}") from None
            before = Control()
        # Later than all that the workers know, also if their clock is ahead of this one.
        known = [_last_start(workers), before.time, *(run.status.control for run in workers)]
        control = dataclasses.replace(before, **changes, time=max(time.time(), max(known) + _TICK))
        _write(self._root, control, owner=workers[0].path.stat())

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            state = self.state()
            stopped = state.stopped
            if all(run in stopped for run in state.waiting):
                return
            time.sleep(_POLL_SECONDS)


def _last_start(workers: list[WorkerRun]) -> float:
    return max(run.manifest.started for run in workers)


def _newest_launch(root: Path) -> list[WorkerRun]:
    """Find the workers to control. They look beside their own directory, so none lies deeper."""
    if not root.is_dir():
        raise InputError(
            f"{root} is not a directory" if root.exists() else f"{root} does not exist"
        )
    if (root / MANIFEST).exists():
        raise InputError(f"{root} is one run; name the directory given to --toy-shadow")
    runs = [WorkerRun.open(manifest.parent) for manifest in root.glob(f"run-*/{MANIFEST}")]
    if not runs:
        raise InputError(
            f"{root} holds no run that this user can read; name the directory given to "
            "--toy-shadow, once the server has started"
        )
    runs.sort(key=lambda run: run.manifest.started)
    running = [run for run in runs if is_running(run.path, run.manifest)]
    serving = [run for run in running if not run.manifest.is_starting]
    return start_of((serving or running or runs)[-1], runs)


def _require_control(run: WorkerRun) -> None:
    settings = run.manifest.settings
    if settings.get("shadow_parity"):
        raise InputError(
            f"{run.path} is a parity run, which checks every call and takes no control"
        )
    if "shadow_requests" not in settings:
        raise InputError(f"{run.path} was written by a command or release that takes no control")


def _write(root: Path, control: Control, owner: os.stat_result) -> None:
    try:
        # mkstemp makes it private.
        descriptor, draft = tempfile.mkstemp(prefix=f"{CONTROL}.", suffix=".part", dir=root)
        try:
            with open(descriptor, "wb") as file:
                if os.geteuid() == 0:  # Under sudo, the workers could not read it otherwise.
                    os.fchown(descriptor, owner.st_uid, owner.st_gid)
                file.write(to_line(control))
            os.replace(draft, root / CONTROL)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {root / CONTROL}: {error.strerror}") from None
