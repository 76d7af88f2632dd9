"""What the command and an engine's process tell each other, as lines of JSON."""

import json
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from vllm_toy.verify.result import Verification
from vllm_toy.verify.switches import Flags, Switch

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    model: str
    flags: Flags = ()  # vLLM's.
    prompts: tuple[str | tuple[int, ...], ...] = ()  # Besides the built-in ones.
    images: tuple[str, ...] = ()  # Paths.
    save: str | None = None  # The folder for the cases of wrong parts.
    check_parts: bool = True


@dataclass(frozen=True)
class Step:
    title: str
    done: int = 0
    total: int = 0  # 0 if it is not known.


@dataclass(frozen=True)
class EngineResult:
    found: Verification
    switches: tuple[Switch, ...] = ()  # Those that were on.
    why_no_parts: str | None = None


@dataclass(frozen=True)
class Message:
    """One field is set. A result or an error is the last message."""

    step: Step | None = None
    result: EngineResult | None = None
    refusal: str | None = None  # One of our own errors, which needs no log to explain it.
    error: str | None = None


def from_line(line: bytes, kind: type[T]) -> T:
    """The inverse of `trace.schema.to_line`, which writes infinity as a string."""
    return msgspec.convert(json.loads(line), kind, strict=False)
