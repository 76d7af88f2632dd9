"""What an operator asks of running workers, through a file in the trace directory."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from vllm_toy.errors import InputError
from vllm_toy.settings import Budget, parse_values

CONTROL = "control.json"
_MAX_BYTES = 4096


@dataclass(frozen=True)
class Control:
    """None leaves a setting as the server was started."""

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
