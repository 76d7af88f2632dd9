"""The `Report` that every command makes, and the one rule for its verdict and exit code.

A report needs no torch, and crosses processes as JSON unchanged.
"""

import enum
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from vllm_toy.oracle.finding import Finding, Verdict, worst_of
from vllm_toy.results.skipped import Effect, Reason, Skipped
from vllm_toy.trace.schema import FAILURES, Skip, Status

CONFIGURED = "configured"  # The engine with the user's own settings.
EAGER = "eager"  # A second one, for the parts that the first hid.
# The parts that are no piece of the model's forward pass. Each one's name is also its kind.
TOKENIZER = "tokenizer"
PREPROCESSING = "preprocessing"
PREFIX_CACHE = "prefix_cache"  # Listed only if it is to blame.
SAMPLER = "sampler"
DETOKENIZER = "detokenizer"
BEFORE_THE_MODEL = (TOKENIZER, PREPROCESSING, PREFIX_CACHE)
AFTER_THE_MODEL = (SAMPLER, DETOKENIZER)


@dataclass(frozen=True)
class PartResult:
    """The result for one part of a model, one attention layer, or one case of a suite."""

    name: str  # A module's path in transformers, or a word such as "logits" if it is no module.
    kind: str  # An open set, such as "mlp" or "decoder".
    finding: Finding
    layer: str | None = None  # The path of the layer that holds it.
    # Where it went wrong. All are empty for a part that did not.
    ranks: tuple[int, ...] = ()
    phases: tuple[str, ...] = ()
    requests: tuple[str, ...] = ()
    case: str | None = None  # The file that `vllm-toy check` replays, if one was saved.
    engines: tuple[str, ...] = ()  # Those of `verify` that this verdict is about.

    @property
    def verdict(self) -> Verdict:
        return self.finding.verdict

    @property
    def is_in_the_model(self) -> bool:
        return self.kind not in (*BEFORE_THE_MODEL, *AFTER_THE_MODEL)

    def joined(self, other: "PartResult") -> "PartResult":
        """Return the result on the rows of both: the worse one, or if they are alike, their sum."""
        if self.verdict != other.verdict:
            return max(self, other, key=lambda part: part.verdict.severity)
        first = self.finding
        second = other.finding
        finding = replace(
            first,
            rows=first.rows + second.rows,
            budget_ratio=max(first.budget_ratio, second.budget_ratio),
            relative_error=max(first.relative_error, second.relative_error),
            max_abs_error=max(first.max_abs_error, second.max_abs_error),
        )
        return replace(
            self,
            finding=finding,
            ranks=tuple(sorted({*self.ranks, *other.ranks})),
            phases=tuple(x for x in ("prefill", "decode") if x in (*self.phases, *other.phases)),
            requests=tuple(dict.fromkeys((*self.requests, *other.requests))),
            case=self.case or other.case,
            engines=tuple(dict.fromkeys((*self.engines, *other.engines))),
        )


def joined_parts(*lists: Iterable[PartResult]) -> list[PartResult]:
    """Join the results on each part. Every list is in the order of the forward pass."""
    order: list[str] = []
    by_name: dict[str, PartResult] = {}
    for parts in lists:
        place = 0
        for part in parts:
            if part.name in by_name:
                by_name[part.name] = by_name[part.name].joined(part)
                place = order.index(part.name) + 1
            else:
                by_name[part.name] = part
                order.insert(place, part.name)
                place += 1
    return [by_name[name] for name in order]


@dataclass(frozen=True)
class ServedToken:
    """One token of a served answer, as the reference sees it."""

    position: int  # In the answer, from 0.
    after: str  # The text just before it.
    text: str
    logprob: float
    rank: int  # 1 if it is the likeliest.
    likeliest: str
    likeliest_logprob: float


@dataclass(frozen=True)
class ServedAnswer:
    """How likely the reference finds an answer that was served earlier. It has no verdict."""

    request: str
    num_tokens: int
    mean_logprob: float
    num_likeliest: int  # Tokens that greedy decoding would have chosen too.
    least_likely: tuple[ServedToken, ...]

    def lines(self) -> list[str]:
        summary = (
            f"The served answer to {self.request!r} has a mean logprob of {self.mean_logprob:.2f} "
            f"in the reference. Of its tokens, {self.num_likeliest:,} in {self.num_tokens:,} are "
            "the likeliest."
        )
        return [summary] + [
            f"  Token {x.position:,}, {x.text!r} after {x.after!r}: logprob {x.logprob:.2f}, rank "
            f"{x.rank:,}. The likeliest is {x.likeliest!r}, at {x.likeliest_logprob:.2f}."
            for x in self.least_likely
            if x.rank > 1
        ]


@dataclass(frozen=True)
class Judgement:
    """What one judge of the parts around the model adds to a report."""

    parts: Sequence[PartResult] = ()
    skipped: Sequence[Skipped] = ()
    notes: Sequence[str] = ()
    served: Sequence[ServedAnswer] = ()


@dataclass(frozen=True)
class RequestResult:
    """The outputs of one request against the reference's."""

    name: str
    verdict: Verdict
    prompt_length: int
    traits: tuple[str, ...]  # What the request went through, such as "a cached prefix".
    positions: tuple[int, ...] = ()  # Of the tokens whose outputs were judged.
    ratios: tuple[float, ...] = ()  # Each one's error over its noise.
    wrong_positions: tuple[int, ...] = ()  # Those that noise cannot explain.


@dataclass(frozen=True)
class Reach:
    """How far the checks went, with None for what is not known. A verdict covers no more."""

    longest_request: int | None = None  # In tokens, up to the last one that was checked.
    widest_batch: int | None = None  # The most requests that were in flight together.
    experts_used: float | None = None  # The share that some judged token was routed to.
    noise: str | None = None  # The arithmetic whose rounding was allowed, such as "bfloat16".
    attention_noise: str | None = None  # The same, in the checks of attention and RoPE.
    # The largest absolute errors.
    max_logprob_error: float | None = None
    max_logit_error: float | None = None
    max_attention_error: float | None = None

    def __str__(self) -> str:
        extent = []
        if self.longest_request:
            tokens = "token" if self.longest_request == 1 else "tokens"
            extent.append(f"the longest request had {self.longest_request:,} {tokens}")
        if self.widest_batch:
            extent.append(f"the widest batch held {self.widest_batch:,}")
        if self.experts_used is not None:  # Rounded down, so that 100% means all.
            extent.append(f"tokens reached {int(100 * self.experts_used)}% of the experts")
        sentences = [f"{', '.join(extent).capitalize()}."] if extent else []
        if self.attention_noise and self.max_attention_error is not None:
            sentences.append(
                f"Attention was allowed the noise of {self.attention_noise}, and is off by at most "
                f"{self.max_attention_error:.3g}."
            )
        errors = {"logprobs": self.max_logprob_error, "logits": self.max_logit_error}
        sizes = [
            f", and {x} are off by at most {e:.2g}" for x, e in errors.items() if e is not None
        ]
        if self.noise and (sizes or self.noise != self.attention_noise):
            sentences.append(f"The noise of {self.noise} was allowed{''.join(sizes)}.")
        return " ".join(sentences)


@dataclass(frozen=True)
class Counters:
    """What a trace's workers counted, beside the results on record."""

    errors: int = 0
    planned_checks: int = 0
    # Failures that may be in no part's result: a full disk kept their records out, or they are of
    # an op that is not understood.
    failures: tuple[Verdict, ...] = ()

    @classmethod
    def of(cls, status: Status, checks: int = 0, failures: Iterable[Verdict] = ()) -> "Counters":
        """Total a status. It may lag the `checks` on record, and `failures` add to its own."""
        # An error that costs a check is in both of the status's counters.
        errors = max(status.errors, status.skipped.get(Skip.ERROR, 0))
        made = max(checks, sum(status.verdicts.values()))
        skipped = sum(count for reason, count in status.skipped.items() if reason != Skip.ERROR)
        return cls(errors, made + skipped + status.dropped + errors, (*status.failures, *failures))


@dataclass(frozen=True)
class Report:
    """What a command found, and what it did not check. `vllm_toy.verify` returns one."""

    model: str = ""
    device: str = ""
    dtype: str = ""
    parts: tuple[PartResult, ...] = ()  # In the order of the forward pass.
    # The attention layers that ran, for a command that checks those by themselves. Coverage is
    # then taken over them, and the parts can only fail the run.
    layers: tuple[PartResult, ...] | None = None
    # The model's end result, as the engine is configured.
    outputs: Finding = field(default_factory=lambda: Finding(Verdict.UNCHECKED))
    output_kind: str = "logprobs"  # What those outputs are, as a plural noun.
    requests: tuple[RequestResult, ...] = ()
    unchecked: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = ()  # Such as what the failing requests share.
    served: tuple[ServedAnswer, ...] = ()  # For the requests that came with their answers.
    reach: Reach | None = None  # None if nothing was judged.
    counters: Counters = Counters()
    # Of a trace's newest start alone, if it has several. A failure of any start counts, but this
    # one has to earn the pass.
    newest: "Report | None" = None

    @property
    def verdict(self) -> Verdict:
        """The verdict under the default demands."""
        return conclude(self).verdict

    @property
    def first(self) -> PartResult | None:
        """The first part with a bug."""
        return next((part for part in self.parts if part.verdict == Verdict.BUG), None)

    @property
    def parts_checked(self) -> int:
        return sum(part.verdict != Verdict.UNCHECKED for part in self.parts)

    @property
    def why_no_reference(self) -> str | None:
        return next((each.why for each in self.skipped_for(Reason.NO_REFERENCE)), None)

    @property
    def lacks_twins(self) -> bool:
        """Whether asking the engine again, to compare it with itself, could still show a bug."""
        is_over = self.verdict == Verdict.BUG or self.skipped_for(Reason.ENGINE_LOST)
        return bool(self.skipped_for(Reason.NO_TWINS)) and not is_over

    def skipped_for(self, *reasons: Reason) -> list[Skipped]:
        return [each for each in self.unchecked if each.reason in reasons]

    def with_skipped(self, more: Iterable[Skipped]) -> "Report":
        """Add to `unchecked`, without repeats, and with what bars a pass first."""
        unique = dict.fromkeys([*self.unchecked, *more])
        return replace(self, unchecked=tuple(sorted(unique, key=lambda x: not x.bars_a_pass)))

    def with_judgement(self, more: Judgement) -> "Report":
        """Add parts around the model, each where a request passes it."""
        order = (*BEFORE_THE_MODEL, None, *AFTER_THE_MODEL)
        parts = joined_parts(self.parts, more.parts)
        parts.sort(key=lambda part: order.index(None if part.is_in_the_model else part.kind))
        report = replace(self, parts=tuple(parts), notes=(*self.notes, *more.notes))
        return replace(report, served=(*self.served, *more.served)).with_skipped(more.skipped)

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.model} on {self.device}, in {self.dtype}."]
        if self.first is not None:
            lines.append(f"The first wrong part is {self.first.name}: {self.first.finding}")
        lines.append(f"Outputs: {self.outputs}")
        lines.append(f"Checked {self.parts_checked} of {len(self.parts)} parts.")
        lines += [str(self.reach)] if self.reach else []
        lines += self.notes
        lines += [line for answer in self.served for line in answer.lines()]
        lines += [f"Left out, {each}" for each in self.unchecked]
        return "\n".join(lines)


def nothing_checked(model: str, device: str, dtype: str, why: str) -> Report:
    """The report on a model that has no reference."""
    outputs = Finding(Verdict.UNCHECKED, evidence=(f"There is no reference: {why}.",))
    skipped = Skipped(Reason.NO_REFERENCE, "the whole model", why)
    return Report(model, device, dtype, outputs=outputs, unchecked=(skipped,))


def nothing_answered(model: str, device: str, dtype: str) -> Report:
    outputs = Finding(Verdict.UNCHECKED, evidence=("No request was answered.",))
    return Report(model, device, dtype, outputs=outputs)


class ExitCode(enum.IntEnum):
    PASSED = 0
    FAILED = 1
    UNCHECKED = 3  # 2 is for a command that came to no verdict.


@dataclass(frozen=True)
class Demands:
    """How much a pass has to rest on."""

    min_coverage: float = 0.5  # The share of the layers, or else of the parts, that have a check.
    max_errors: float = 0.01  # Errors stay under this share of the planned checks.
    allow_incomplete: bool = False  # Whether a reason that can be waived is.


DEFAULT_DEMANDS = Demands()


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    exit_code: ExitCode
    # Why what was checked is too little for a pass, as sentences.
    shortfalls: Sequence[str] = field(default=(), compare=False)
    failing: Collection[Verdict] = field(default=(Verdict.BUG,), compare=False)


def conclude(
    report: Report, fail_on: Verdict = Verdict.BUG, demands: Demands = DEFAULT_DEMANDS
) -> Outcome:
    """Give a report its verdict and exit code. `fail_on` is the mildest verdict that fails it."""
    judged = [each.verdict for each in (*(report.layers or ()), *report.parts)]
    worst = worst_of([*judged, report.outputs.verdict, *report.counters.failures])
    failing = [verdict for verdict in FAILURES if verdict.severity >= fail_on.severity]
    shortfalls = list(dict.fromkeys(_shortfalls(report, demands)))
    if worst in failing:
        return Outcome(worst, ExitCode.FAILED, shortfalls, failing)
    if not shortfalls:
        return Outcome(worst, ExitCode.PASSED, shortfalls, failing)
    verdict = worst if worst in FAILURES else Verdict.UNCHECKED
    return Outcome(verdict, ExitCode.UNCHECKED, shortfalls, failing)


def conclude_recording(losses: Sequence[Skipped]) -> Outcome:
    """End a run that only records. It succeeds if nothing keeps its recording from passing."""
    return Outcome(Verdict.UNCHECKED, ExitCode.UNCHECKED if losses else ExitCode.PASSED)


def _shortfalls(report: Report, demands: Demands) -> Iterator[str]:
    if report.newest is None:
        yield from _too_few_checks(report, demands)
    elif too_few := [*_too_few_checks(report.newest, demands), *_losses(report.newest)]:
        yield "The newest start has to earn the pass by itself."
        yield from too_few
    yield from _losses(report)
    if any(each.can_be_waived for each in report.unchecked) and not demands.allow_incomplete:
        yield "What is missing may hold a failure (--allow-incomplete accepts that)."


def _losses(report: Report) -> list[str]:
    lost = [each for each in report.unchecked if each.reason.effect == Effect.BARS]
    # One of these is enough here, since all are listed with what was not checked.
    plain = [f"It did not check {each}." for each in lost if not each.has_own_words]
    return [each.sentence for each in lost if each.has_own_words] + plain[:1]


def _too_few_checks(report: Report, demands: Demands) -> Iterator[str]:
    required = _to_cover(report)
    checked = sum(verdict != Verdict.UNCHECKED for verdict in required)
    in_the_model = [part.verdict for part in report.parts if part.is_in_the_model]
    if not checked and set(in_the_model) <= {Verdict.UNCHECKED}:
        yield (
            "Nothing of the model was checked." if report.parts_checked else "Nothing was checked."
        )
    elif checked / max(1, len(required)) < demands.min_coverage:
        unit = "parts" if report.layers is None else "layers"
        yield (
            f"Only {checked:,} of {len(required):,} {unit} were covered, "
            f"and a pass needs {_percent(demands.min_coverage)} (--min-coverage)."
        )
    counters = report.counters
    if counters.errors and counters.errors / counters.planned_checks >= demands.max_errors:
        yield (
            f"Errors hit {counters.errors:,} of {counters.planned_checks:,} planned checks, "
            f"and a pass needs under {_percent(demands.max_errors)} (--max-errors)."
        )


def _to_cover(report: Report) -> list[Verdict]:
    """The verdicts that coverage is taken over. Outputs that were judged count as one part."""
    if report.layers is not None:
        return [layer.verdict for layer in report.layers]
    parts = [part.verdict for part in report.parts if part.is_in_the_model]
    if report.skipped_for(Reason.PARTS_HIDDEN):
        parts = [verdict for verdict in parts if verdict != Verdict.UNCHECKED]
    outputs = report.outputs.verdict
    return parts if outputs == Verdict.UNCHECKED else [outputs, *parts]


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
