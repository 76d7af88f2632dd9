"""Every setting, once: its default, its parser, its variable and its flag."""

import contextlib
import dataclasses
import fnmatch
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from vllm_toy.errors import InputError

PLUGIN_NAME = "vllm_toy"
DEFAULT_BUDGET = 0.03
FP32_SOFTMAX_VARIABLE = "VLLM_FP32_SOFTMAX_VISION"

_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) *(?:(?P<unit>[KMGT])(?:iB|B)?)?", re.IGNORECASE)
_BYTES_PER_UNIT = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}

Budget = float | Literal["all"]


def _switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("0", "false", "no", "off"):
        return False
    raise ValueError("1 or 0")


def _directory(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("the path of a directory")
    # Workers may run in another working directory.
    return os.path.abspath(os.path.expanduser(value))


def _number(value: object) -> float:
    with contextlib.suppress(ValueError):
        return float(str(value))
    return math.nan


def _budget(value: object) -> Budget:
    if str(value).strip().lower() == "all":
        return "all"
    share = _number(value)
    if not 0 < share <= 1:
        raise ValueError("a share of serving time above 0 and up to 1, such as 0.03, or 'all'")
    return share


def _count(value: object) -> int:
    text = str(value).strip()
    if not text.isdecimal():
        raise ValueError("a whole number, such as 6")
    return int(text)


def _pattern(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("'all', or layer names such as '*.layers.3.*', separated by commas")
    return value


def _size(value: object) -> int:
    size = 0
    match = _SIZE.fullmatch(str(value).strip())
    if match is not None:
        unit = (match["unit"] or "").upper()
        size = int(float(match["number"]) * _BYTES_PER_UNIT[unit])
    if size < 2**20:
        raise ValueError("a size of at least 1M, such as 500M or 2G")
    return size


@dataclass(frozen=True)
class Option:
    """How one field of `Settings` is spelt and parsed."""

    name: str
    variable: str
    flag: str
    metavar: str | None  # None for a switch.
    parser: Callable[[object], object]
    help: str

    def parse(self, value: object, source: str) -> object:
        try:
            return self.parser(value)
        except ValueError as expected:
            raise InputError(f"{source} must be {expected}, not {value!r}") from None


OPTIONS = (
    Option(
        name="replace",
        variable="VLLM_TOY",
        flag="--plugin",
        metavar=PLUGIN_NAME,
        parser=_switch,
        help="Replace Pixtral's vision attention with vllm_toy's device-aware one.",
    ),
    Option(
        name="capture",
        variable="VLLM_TOY_CAPTURE",
        flag="--toy-capture",
        metavar=None,
        parser=_switch,
        help="Build full CUDA graphs and Gaudi's compiled regions with taps on attention, so that "
        "vllm_toy.verify can name their wrong parts.",
    ),
    Option(
        name="shadow",
        variable="VLLM_TOY_SHADOW",
        flag="--toy-shadow",
        metavar="DIR",
        parser=_directory,
        help="Check the model against an independent reference while serving, and write a trace "
        "to DIR.",
    ),
    Option(
        name="shadow_budget",
        variable="VLLM_TOY_SHADOW_BUDGET",
        flag="--toy-shadow-budget",
        metavar="SHARE",
        parser=_budget,
        help=f"Share of serving time that shadow mode may take (default: {DEFAULT_BUDGET}), "
        "or 'all' to check every call and wait for the checker.",
    ),
    Option(
        name="shadow_tensors",
        variable="VLLM_TOY_SHADOW_TENSORS",
        flag="--toy-shadow-tensors",
        metavar="LAYERS",
        parser=_pattern,
        help="Keep the tensors of every check in these layers, not only of failures: 'all', or "
        "patterns such as '*.layers.3.*', separated by commas.",
    ),
    Option(
        name="shadow_max_size",
        variable="VLLM_TOY_SHADOW_MAX_SIZE",
        flag="--toy-shadow-max-size",
        metavar="SIZE",
        parser=_size,
        help="Disk space that the trace directory may take (default: 1G).",
    ),
    Option(
        name="shadow_parity",
        variable="VLLM_TOY_SHADOW_PARITY",
        flag="--toy-shadow-parity",
        metavar=None,
        parser=_switch,
        help="Keep the same rows on every machine, for `vllm-toy diff`. Implies a budget of 'all'.",
    ),
    Option(
        name="shadow_graphs",
        variable="VLLM_TOY_SHADOW_GRAPHS",
        flag="--toy-shadow-graphs",
        metavar=None,
        parser=_switch,
        help="Capture from inside full CUDA graphs and Gaudi's compiled regions (default: on). "
        "Without it, shadow mode turns off the graphs that would hide attention.",
    ),
    Option(
        name="shadow_model",
        variable="VLLM_TOY_SHADOW_MODEL",
        flag="--toy-shadow-model",
        metavar=None,
        parser=_switch,
        help="Check the whole model against its checkpoint, and not only attention (default: on).",
    ),
    Option(
        name="shadow_max_memory",
        variable="VLLM_TOY_SHADOW_MAX_MEMORY",
        flag="--toy-shadow-max-memory",
        metavar="SIZE",
        parser=_size,
        help="Host memory that the process which checks the whole model may take (default: 8G).",
    ),
    Option(
        name="shadow_requests",
        variable="VLLM_TOY_SHADOW_REQUESTS",
        flag="--toy-shadow-requests",
        metavar="N",
        parser=_count,
        help="Let up to N requests a minute ask to be checked in full, outside the budget "
        "(default: 0).",
    ),
)

VARIABLES = (*(option.variable for option in OPTIONS), FP32_SOFTMAX_VARIABLE)


def parse_values(values: Mapping[str, object]) -> dict[str, Any]:
    """Validate settings that are given by name."""
    options = {option.name: option for option in OPTIONS}
    unknown = sorted(values.keys() - options.keys())
    if unknown:
        raise InputError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(options)}")
    given = {name: value for name, value in values.items() if value is not None}
    return {name: options[name].parse(value, name) for name, value in given.items()}


@dataclass(frozen=True)
class Settings:
    """The settings of one engine. `OPTIONS` says what each means."""

    replace: bool = False
    capture: bool = False
    shadow: str | None = None
    shadow_budget: Budget = DEFAULT_BUDGET
    shadow_tensors: str | None = None
    shadow_max_size: int = 2**30
    shadow_parity: bool = False
    shadow_graphs: bool = True
    shadow_model: bool = True
    shadow_max_memory: int = 2**33
    shadow_requests: int = 0

    @classmethod
    def resolve(cls, overrides: Mapping[str, object]) -> "Settings":
        """The settings in `overrides`, with the environment's for those that it leaves out."""
        values = parse_values(overrides)
        for option in OPTIONS:
            text = os.environ.get(option.variable)
            if text and option.name not in values:
                values[option.name] = option.parse(text, option.variable)
        if values.get("shadow_parity"):
            values["shadow_budget"] = "all"
        return cls(**values)

    @property
    def active(self) -> bool:
        return self.replace or self.capture or self.shadow is not None

    def keeps_tensors(self, layer: str) -> bool:
        """Whether the tensors of this layer's passing checks are kept too."""
        patterns = self.shadow_tensors.split(",") if self.shadow_tensors else []
        if "all" in patterns:
            return True
        return any(fnmatch.fnmatchcase(layer, pattern.strip()) for pattern in patterns)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def fp32_softmax_vision() -> bool:
    """Whether the vision tower is asked for a float32 softmax, spelt as in vllm-gaudi."""
    return os.environ.get(FP32_SOFTMAX_VARIABLE, "").lower() in ("true", "1")
