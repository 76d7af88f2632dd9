"""What a request asks of the sampler, and the evidence that one token leaves. Needs no torch."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

GREEDY_BELOW = 1e-5  # vLLM takes a lower temperature for zero.


@dataclass(frozen=True)
class SamplerSettings:
    """A request's settings, with the names and defaults of vLLM's `SamplingParams`."""

    temperature: float = 1.0
    top_k: int = 0  # 0 and -1 keep every token.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()  # Empty if all are.
    bad_words_token_ids: Sequence[Sequence[int]] = ()
    min_tokens: int = 0
    all_stop_token_ids: Sequence[int] = ()  # What `min_tokens` holds back, with every EOS.
    seed: int | None = None
    logprobs: int | None = None  # The length of the top list that the answer shows.
    # The engine's own settings.
    logprobs_mode: str = "raw_logprobs"
    masked_token_ids: Sequence[int] = ()

    @classmethod
    def of(cls, parameters: object, **others: Any) -> "SamplerSettings":
        """Copy the settings from vLLM's `SamplingParams`. `others` add to them or replace them."""
        given = {each.name: getattr(parameters, each.name, None) for each in fields(cls)}
        given["all_stop_token_ids"] = tuple(given["all_stop_token_ids"] or ())
        return cls(**{name: x for name, x in given.items() if x is not None} | others)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @cached_property
    def in_use(self) -> tuple[str, ...]:
        """The names of those of `SETTINGS` that can change which token is chosen."""
        is_on = {
            "temperature": not self.is_greedy and self.temperature != 1,
            "top_k": not self.is_greedy and self.top_k > 0,
            "top_p": not self.is_greedy and self.top_p < 1,
            "min_p": not self.is_greedy and self.min_p > 0,
            "repetition_penalty": self.repetition_penalty != 1,
            "bad_words": bool(self.bad_words_token_ids),
            "seed": not self.is_greedy and self.seed is not None,
            "grammar": False,  # It comes with each step, as a mask.
        }
        return tuple(x for x in SETTINGS if (is_on[x] if x in is_on else getattr(self, x)))


PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
CUT_OFFS = ("min_p", "top_k", "top_p")
MASKS = ("allowed_token_ids", "bad_words", "min_tokens", "grammar")
SETTINGS = ("temperature", *CUT_OFFS, *PENALTIES, "logit_bias", *MASKS, "seed")


def why_not_judged(parameters: object) -> str | None:
    """Name what in vLLM's `SamplingParams` chooses tokens in a way that is not known here."""
    for name in ("thinking_token_budget", "trace_decode_token_ids", "logits_processors"):
        if getattr(parameters, name, None) not in (None, []):
            return f"their requests set {name}"
    return None


class Phase(enum.StrEnum):
    """Where a token stands in its step. That must be settled before the token is drawn."""

    PLAIN = "plain"  # The step has no draft for its request.
    DRAFTED = "drafted"  # A draft stood here, and was accepted or replaced.
    BONUS = "bonus"  # It follows the last draft.


@dataclass(frozen=True)
class ShownLogprobs:
    """What an answer has to show for a token, under the engine's `logprobs_mode`."""

    chosen: float
    ranks: tuple[int, int]  # The lowest and highest rank that ties allow, from 1.
    top: tuple[float, ...]  # The highest values, in falling order, as far as they are certain.
    tolerance: float


@dataclass(frozen=True)
class Evidence:
    """What one chosen token says about the sampler. It holds no token id, and fits in JSON."""

    request: str
    index: int  # How many tokens the request had generated before.
    phase: Phase = Phase.PLAIN
    is_greedy: bool = False
    seed: int | None = None
    settings: tuple[str, ...] = ()  # Those of `SETTINGS` that were in force.
    skipped: str | None = None  # Why nothing can be said about this token.
    # Why no sound sampler chooses this token: causes, each with a clause that explains it.
    violations: tuple[tuple[str, str], ...] = ()
    # The logarithm of an e-value for each fault that the token bears on. See `bets.py`.
    log_e_values: Mapping[str, float] = field(default_factory=dict)
    # The variance of the logprob under the right distribution, and by how much the token's logprob
    # exceeds its mean. Together they fit a temperature.
    variance: float = 0.0
    score: float = 0.0
    power: float = 0.0  # The log e-value to expect if the temperature were a fifth too high.
    shown: ShownLogprobs | None = None  # If the request asked for logprobs.
