"""What `verify` found. It needs no torch, and goes through JSON unchanged."""

from dataclasses import dataclass

from vllm_toy.oracle.finding import Finding, Verdict

THE_PARTS = "the parts"  # A gap's `what`, if no part could be checked.


@dataclass(frozen=True)
class Part:
    name: str  # Its module's path in transformers, or "logits".
    kind: str  # One of `oracle.parts.layout.Kind`.
    finding: Finding
    layer: str | None = None  # The path of the layer that holds it.
    # Where it went wrong. All are empty for a part that did not.
    ranks: tuple[int, ...] = ()
    phases: tuple[str, ...] = ()
    requests: tuple[str, ...] = ()
    case: str | None = None  # The file that `vllm-toy check` replays, if one was saved.


@dataclass(frozen=True)
class Gap:
    """Something that was left out."""

    what: str
    why: str
    bars_a_pass: bool = False  # Without it, too little is known to say that the model is right.
    can_be_waived: bool = False  # By --allow-incomplete. What was lost on the way cannot.

    def __str__(self) -> str:
        return f"{self.what}: {self.why}"


@dataclass(frozen=True)
class RequestResult:
    """The logprobs of one request against the reference's."""

    name: str
    verdict: Verdict
    prompt_length: int
    traits: tuple[str, ...]  # What the request went through, such as "a cached prefix".
    positions: tuple[int, ...] = ()  # Of the tokens whose successors were scored.
    ratios: tuple[float, ...] = ()  # Each one's error over its noise.
    wrong_positions: tuple[int, ...] = ()  # Those that noise cannot explain.


@dataclass(frozen=True)
class Reach:
    """How far the judged requests went. A verdict says nothing of what lies beyond."""

    longest_request: int  # In tokens, with the generated ones.
    widest_batch: int  # The most requests that were in flight together.
    experts_used: float | None  # The share that some token was routed to. None without experts.
    noise: str  # The arithmetic whose rounding was allowed, such as "bfloat16".
    max_logprob_error: float

    def __str__(self) -> str:
        experts = ""
        if self.experts_used is not None:  # Rounded down, so that 100% means all.
            experts = f", and tokens reached {int(100 * self.experts_used)}% of the experts"
        return (
            f"The longest request had {self.longest_request:,} tokens, the widest batch held "
            f"{self.widest_batch:,}{experts}. The noise of {self.noise} was allowed, and logprobs "
            f"are off by at most {self.max_logprob_error:.2g}."
        )


@dataclass(frozen=True)
class Verification:
    model: str
    device: str
    dtype: str
    verdict: Verdict
    outputs: Finding  # On the logprobs, as the engine is configured.
    requests: tuple[RequestResult, ...] = ()
    parts: tuple[Part, ...] = ()  # In the order of the forward pass.
    unchecked: tuple[Gap, ...] = ()
    notes: tuple[str, ...] = ()  # Such as what the failing requests share.
    reach: Reach | None = None  # None if nothing was judged.

    @property
    def first(self) -> Part | None:
        """The first part with a bug."""
        return next((part for part in self.parts if part.finding.verdict == Verdict.BUG), None)

    @property
    def parts_checked(self) -> int:
        return sum(part.finding.verdict != Verdict.UNCHECKED for part in self.parts)

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.model} on {self.device}, in {self.dtype}."]
        if self.first is not None:
            lines.append(f"The first wrong part is {self.first.name}: {self.first.finding}")
        lines.append(f"Outputs: {self.outputs}")
        lines.append(f"Checked {self.parts_checked} of {len(self.parts)} parts.")
        lines += [str(self.reach)] if self.reach else []
        lines += self.notes
        lines += [f"Left out, {gap}" for gap in self.unchecked]
        return "\n".join(lines)
