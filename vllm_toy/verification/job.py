"""What the command and an engine's process tell each other, as lines of JSON."""

import json
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from vllm_toy.results.report import Report
from vllm_toy.verification.asking import Wait
from vllm_toy.verification.limits import DEFAULT_TIMEOUT
from vllm_toy.verification.switches import Flags, Switch

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    model: str
    flags: Flags = ()  # vLLM's.
    prompts: tuple[dict[str, object], ...] = ()  # Besides the built-in ones.
    images: tuple[str, ...] = ()  # PNG files in base64, so that none is written to a disk.
    save: str | None = None  # The folder for the cases of wrong parts.
    check_parts: bool = True
    timeout: float = DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Step:
    title: str
    done: int = 0
    total: int = 0  # 0 if it is not known.


@dataclass(frozen=True)
class EngineResult:
    found: Report
    switches: tuple[Switch, ...] = ()  # Those that were on.
    why_no_parts: str | None = None
    is_engine_lost: bool = False


@dataclass(frozen=True)
class Message:
    """At most one field is set. A result, a refusal or an error is the last message.

    Any message ends the previous one's wait.
    """

    step: Step | None = None
    wait: Wait | None = None
    unanswered: Report | None = None  # The engine is up. This stands if its process is lost.
    result: EngineResult | None = None
    refusal: str | None = None  # One of our own errors, which needs no log to explain it.
    error: str | None = None

    @property
    def is_last(self) -> bool:
        return (self.result, self.refusal, self.error) != (None, None, None)


def from_line(line: bytes, kind: type[T]) -> T:
    """The inverse of `trace.schema.to_line`, which writes infinity as a string."""
    return msgspec.convert(json.loads(line), kind, strict=False)
