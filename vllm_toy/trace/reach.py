"""How far a trace's checks went."""

from dataclasses import dataclass, field

from vllm_toy.oracle.finding import Verdict
from vllm_toy.trace.parts import PartList, Pass, Token
from vllm_toy.trace.schema import Record


def _larger(so_far: float | None, value: float | None) -> float | None:
    return max((x for x in (so_far, value) if x is not None), default=None)


@dataclass
class Reach:
    """Zero and None stand for what the trace does not say."""

    longest_request: int = 0  # In tokens, up to the last one that was checked.
    widest_batch: int = 0  # Requests in a step that was checked.
    attention_noise: set[str] = field(default_factory=set)  # The dtypes whose rounding is allowed.
    max_attention_error: float | None = None  # Absolute, in attention or RoPE.
    noise: set[str] = field(default_factory=set)  # The same two for the whole model.
    max_logit_error: float | None = None
    experts_used: float | None = None  # The share that some judged token was routed to.
    paths: set[str] = field(default_factory=set)  # By `EnginePath`, those that some check took.

    def add_record(self, record: Record) -> None:
        finding = record.finding
        if finding.verdict == Verdict.UNCHECKED:
            return
        self.longest_request = max(self.longest_request, record.length)
        self.widest_batch = max(self.widest_batch, record.batch)
        self.max_attention_error = _larger(self.max_attention_error, finding.max_abs_error)
        self.paths.update(record.paths)
        if finding.dtype:
            self.attention_noise.add(finding.dtype)

    def add_pass(self, made: Pass, tokens: list[Token]) -> None:
        """`tokens` are those of the pass that count."""
        self.longest_request = max(self.longest_request, *(x.position + 1 for x in tokens))
        self.widest_batch = max(self.widest_batch, made.batch)
        self.max_logit_error = _larger(self.max_logit_error, made.logit_error)

    def add_list(self, part_list: PartList, is_of_all_requests: bool) -> None:
        if part_list.noise:
            self.noise.add(part_list.noise)
        if is_of_all_requests:
            self.experts_used = _larger(self.experts_used, part_list.experts_used)
