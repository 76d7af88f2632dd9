"""What a run stores of its checks of parts: the model's, and the sampler.

Older readers pass these files by.
"""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_toy.oracle.finding import Finding
from vllm_toy.trace.schema import Phase, RowKey

PARTS = "parts.json"
PASSES = "passes.jsonl"
SAMPLED_STEPS = "sampler.jsonl"
# In a parity file, the device's logits for the same spread of the vocabulary on every machine.
PARITY_LOGITS = "logits"


class Method(enum.StrEnum):
    """How the whole model is checked."""

    BY_PART = "by_part"  # Each part starts from the device's own input.
    BY_PATH = "by_path"  # From the token's embedding, with only attention's output taken over.


class RowSkip(enum.StrEnum):
    """Why a token was not judged, in some parts or in all."""

    LORA = "lora"
    NO_TOKEN = "no_token"
    NO_POSITIONS = "no_positions"
    NOT_CAPTURED = "not_captured"
    TOO_MANY = "too_many"
    NO_REFERENCE = "no_reference"
    SHUTDOWN = "shutdown"
    ROUTER_TIE = "router_tie"
    AFTER_A_FAULT = "after_a_fault"


_IN_SOME_PARTS = (RowSkip.ROUTER_TIE, RowSkip.AFTER_A_FAULT)
ROW_SKIP_REASONS: dict[str, str] = {
    RowSkip.LORA: "a LoRA adapter changed the checkpoint's weights for them",
    RowSkip.NO_TOKEN: "they came as embeddings, and not as tokens",
    RowSkip.NO_POSITIONS: "images shift their M-RoPE positions",
    RowSkip.NOT_CAPTURED: "the step did not pass them through every tap",
    RowSkip.TOO_MANY: "more were asked for than a step or the queue holds",
    RowSkip.NO_REFERENCE: "the reference's process was not running",
    RowSkip.SHUTDOWN: "the engine stopped first",
    RowSkip.ROUTER_TIE: "within rounding, a router may have chosen other experts (some parts only)",
    RowSkip.AFTER_A_FAULT: "an earlier fault, or a value that is not finite, hides later parts",
}


@dataclass(frozen=True)
class ListedPart:
    name: str  # Its module's path in transformers, or "logits". Glue has its layer's name.
    kind: str  # An open set, such as "mlp" or "attention".
    layer: str | None = None
    unchecked: str | None = None  # Why it cannot be checked.


@dataclass(frozen=True)
class PartList:
    """`parts.json`. It is replaced when checks stop or change, and `parts` keep their order."""

    method: str | None = None  # A `Method`; None if there never was a reference.
    parts: tuple[ListedPart, ...] = ()  # In the order of the forward pass.
    # Why the whole model is not checked. With a `method`, the check started and was then lost.
    unchecked: str | None = None
    notes: tuple[str, ...] = ()  # What the checks leave out.
    noise: str | None = None  # The arithmetic whose rounding the checks allow.
    experts_used: float | None = None  # The share that some judged token was routed to.


class Token(NamedTuple):
    request: str
    position: int
    phase: Phase


@dataclass(frozen=True)
class PartFailure:
    part: str
    finding: Finding  # `precision_loss` or `bug`.
    requests: tuple[str, ...]  # Whose rows showed it. Evidence may come from earlier passes.
    phases: tuple[Phase, ...]


@dataclass
class Pass:
    """A line of `passes.jsonl`: one pass of the reference over some tokens, and so one check of
    each part that has a ratio. Without a failure, that check's verdict is `rounding`.
    """

    tokens: tuple[Token, ...]
    # For each listed part, its worst row's error over a row's limit. None if it was not judged.
    ratios: tuple[float | None, ...]
    failures: tuple[PartFailure, ...] = ()
    skipped: dict[str, int] = field(default_factory=dict)  # Of `tokens`, by `RowSkip`.
    rank: int = 0
    time: float = 0.0
    # A safetensors file: the device's output `[rows, width]` under each part's name, for those
    # that can be seen, and `PARITY_LOGITS`. Logits are NaN where the device computed none.
    parity: str | None = None
    parity_rows: tuple[RowKey, ...] = ()
    # For each listed part, the rows that were judged. Empty if that is the same in all of them.
    rows: tuple[int, ...] = ()
    batch: int = 0  # The most requests in a step that its tokens are from.
    logit_error: float | None = None  # The largest absolute error of a logit that was judged.

    @property
    def tokens_left_out(self) -> int:
        """The number of `tokens` that may have been judged in no part."""
        return sum(count for reason, count in self.skipped.items() if reason not in _IN_SOME_PARTS)

    def rows_of(self, index: int) -> int:
        if index < len(self.rows):
            return self.rows[index]
        return max(0, len(self.tokens) - self.tokens_left_out)


@dataclass(frozen=True)
class SampledStep:
    """A line of `sampler.jsonl`: the tokens of one step on which the sampler was judged."""

    tokens: dict[str, int]  # How many, by request.
    # These two are of all random draws since the worker's start, or since they last failed.
    ratio: float = 0.0  # The evidence against the sampler, over what a failure takes.
    power: float = 0.0  # The ratio to expect if the temperature were a fifth too high.
    settings: tuple[str, ...] = ()  # The names of those that were in force, such as "top_k".
    failures: tuple[PartFailure, ...] = ()
    time: float = 0.0
