"""The JSON that a trace holds. It needs no torch, so reports load quickly."""

import dataclasses
import enum
import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import distributions
from typing import Literal, NamedTuple

from vllm_toy import __version__
from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.registry import OPS

FORMAT_VERSION = 1
# Of a case that a reader of format 1 would misread. Other cases keep the older version.
NEWEST_CASE_FORMAT = 2
MANIFEST = "manifest.json"
RECORDS = "records.jsonl"
PLANS = "requests.jsonl"
STATUS = "status.json"
# The name that a status gets when a newer one could not be written.
STALE_STATUS = "status.stale.json"
LOCK = "worker.lock"
# The worker method that answers with a `Status`.
STATUS_METHOD = "vllm_toy_status"

# Open sets, so that a reader keeps a trace that holds a value which it has not met.
Kind = str  # Of a layer: "vision", "audio" or "decoder".
Stage = str  # The name of an op in `oracle.registry`.
Phase = str  # "vision", "audio", "prefill" or "decode".

TOWER_INPUTS = {"vision": "images", "audio": "sound"}  # By the kind of a tower's layers.
FAILURES = (Verdict.PRECISION_LOSS, Verdict.BUG)


class Skip(enum.StrEnum):
    """Why a check that was planned was not made."""

    NO_HISTORY = "no_history"
    NOT_CALLED = "not_called"
    CALLED_AGAIN = "called_again"
    NO_TOKENS = "no_tokens"
    NO_ROTATION = "no_rotation"
    NO_POSITIONS = "no_positions"
    NO_ROOM = "no_room"
    STEP_FAILED = "step_failed"
    ERROR = "error"


SKIP_REASONS: dict[str, str] = {
    Skip.NO_HISTORY: "its keys are only in a cache whose layout is unknown",
    Skip.NOT_CALLED: "the step did not call the layer's attention where it is tapped",
    Skip.CALLED_AGAIN: "the layer was called again for the same tokens",
    Skip.NO_TOKENS: "its tokens were in no call",
    Skip.NO_ROTATION: (
        "the layer called no rotary function that can be tapped, so only its attention was checked"
    ),
    Skip.NO_POSITIONS: (
        "the M-RoPE positions of its video or audio are unknown, so only its attention was checked"
    ),
    Skip.NO_ROOM: "its tokens did not fit the buffers that a graph copies into",
    Skip.STEP_FAILED: "a step of its request raised or was abandoned",
    Skip.ERROR: "shadow mode hit an error",
}


class Ask(enum.StrEnum):
    """What became of a request that asked to be checked in full."""

    ACCEPTED = "accepted"
    NOT_ALLOWED = "not_allowed"
    OVER_RATE = "over_rate"
    PAUSED = "paused"


REFUSALS: dict[str, str] = {
    Ask.NOT_ALLOWED: "--toy-shadow-requests allows none",
    Ask.OVER_RATE: "more asked in a minute than --toy-shadow-requests allows",
    Ask.PAUSED: "shadow mode was paused",
}


class EnginePath(enum.StrEnum):
    """A way through the engine that only some steps take."""

    PREFIX_CACHE = "prefix_cache"
    CHUNKED_PREFILL = "chunked_prefill"
    DRAFTS = "drafts"
    PREEMPTION = "preemption"


@dataclass(frozen=True)
class Layer:
    """One attention layer, as one worker sees it."""

    name: str
    kind: Kind
    index: int  # Among the layers of its kind.
    num_heads: int = 0
    first_head: int = 0  # The global number of this worker's first head.
    unchecked: str | None = None  # Why it cannot be checked.
    notes: tuple[str, ...] = ()  # What its checks leave out.
    total_heads: int = 0  # Over all ranks, if there are several.
    design: str | None = None  # How its back end is coarse on purpose. Checks allow for that.


def running_order(kind: Kind, index: int) -> tuple[bool, Kind, int]:
    """A key that sorts layers as a model runs them: the towers first."""
    return kind not in TOWER_INPUTS, kind, index


@dataclass(frozen=True)
class Manifest:
    """`manifest.json`: what a worker ran, and its attention layers."""

    model: str
    device: str
    dtype: str
    layers: tuple[Layer, ...]
    rank: int = 0
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, object] = field(default_factory=dict)
    started: float = 0.0
    format_version: int = FORMAT_VERSION
    # The fields below are shadow mode's.
    start_id: str = ""  # The same for all workers of a start, where vLLM gives them one.
    machine: str = ""
    keeps_status: bool = False  # It has a status from its start, so a missing one was lost.
    is_starting: bool = False  # The layers have not been found yet, so `layers` is empty.
    features: tuple[tuple[str, str], ...] = ()  # What is on and is never checked, and why.
    paths: tuple[str, ...] = ()  # By `EnginePath`, those that are on.
    checks_sampler: bool = False  # Only the worker that gives the scheduler its tokens does.

    @property
    def title(self) -> str:
        ranks = self.settings.get("tensor_parallel_size", 1)
        split = "" if ranks == 1 else f", tensor parallel {ranks}"
        return f"{self.model} on {self.device}, {self.dtype}{split}"


class RowKey(NamedTuple):
    """Names a row in the same way on every machine."""

    source: str  # A hash of the prompt, or of the image.
    position: int
    prefix: str  # A hash of all that the row depends on.


@dataclass
class Record:
    """A line of `records.jsonl`: one check of attention, RoPE or another op."""

    layer: str
    kind: Kind
    stage: Stage
    phase: Phase
    finding: Finding
    first_head: int = 0  # The global number of the head behind `finding.head_ratios[0]`.
    rank: int = 0
    time: float = 0.0
    request: str | None = None
    # Where a decoder's earlier keys came from: our own copy, or in part the cache.
    history: Literal["own", "cache"] | None = None
    tensors: str | None = None  # File names, within the run's directory.
    case: str | None = None
    parity: str | None = None
    parity_rows: tuple[RowKey, ...] = ()
    run: str = ""  # The run's directory. The reader fills it in.
    length: int = 0  # The tokens of a decoder's request at the end of that step.
    batch: int = 0  # The requests in that step.
    paths: tuple[str, ...] = ()  # By `EnginePath`, those that the request took in that step.
    # Of a vision call: the other requests that had images in it. `request` has the worst row.
    shared_with: tuple[str, ...] = ()

    @property
    def failed(self) -> bool:
        return self.finding.verdict in FAILURES

    @property
    def speaks_for(self) -> tuple[str | None, ...]:
        """The requests that this check counts for. A failure counts only for its worst row's."""
        return (self.request,) if self.failed else (self.request, *self.shared_with)

    @property
    def place(self) -> str:
        """Where the worst row is, in words."""
        label = OPS[self.stage].label if self.stage in OPS else self.stage
        parts = [self.layer, f"{self.phase} {label}"]
        worst = self.finding.worst
        if worst is not None:
            parts += [f"head {worst.head}", f"row {worst.row}"]
        parts.append(f"rank {self.rank}")
        if self.request is not None:
            parts.append(f"request {self.request}")
        return ", ".join(parts)


@dataclass
class UnknownRecord(Record):
    """A record of an op that is not in the registry, as a later release may write.

    We cannot tell what a pass of such an op proves, so its verdict is `unchecked` unless it failed.
    """

    has_verdict: bool = True  # Otherwise it may report a failure in a way that we cannot read.

    @classmethod
    def of(cls, record: Record) -> "UnknownRecord":
        unknown = cls(**vars(record))
        if not record.failed:
            unknown.finding = Finding(Verdict.UNCHECKED)
        return unknown

    @classmethod
    def salvaged(cls, stage: Stage, layer: object, finding: object) -> "UnknownRecord":
        """Make one from the JSON values of a line that does not have the shape of a record."""
        stated = finding.get("verdict") if isinstance(finding, dict) else None
        verdict = Verdict(str(stated)) if stated in FAILURES else Verdict.UNCHECKED
        return cls(
            layer=layer if isinstance(layer, str) else "",
            kind="",
            stage=stage,
            phase="",
            finding=Finding(verdict),
            has_verdict=stated in list(Verdict),
        )


@dataclass
class Status:
    """`status.json`: a worker's counters. They include findings that did not reach the trace."""

    verdicts: dict[str, int] = field(default_factory=dict)
    causes: dict[str, int] = field(default_factory=dict)
    dropped: int = 0
    unrecorded: int = 0
    errors: int = 0
    worst_ratio: float = 0.0
    skipped: dict[str, int] = field(default_factory=dict)  # By `Skip`.
    # The whole model has counters of its own, so that those above stay attention's.
    part_verdicts: dict[str, int] = field(default_factory=dict)
    part_causes: dict[str, int] = field(default_factory=dict)
    part_tokens: int = 0
    part_skipped: dict[str, int] = field(default_factory=dict)  # Tokens, by `parts.RowSkip`.
    part_unrecorded: int = 0  # Passes.
    references: int = 0  # Processes of the reference that are running.
    asked: dict[str, int] = field(default_factory=dict)  # Requests, by `Ask`.
    paused: int = 0  # Workers that are paused now.
    paused_steps: int = 0  # Steps that were served during a pause.
    control: float = 0.0  # The `time` of the newest `Control` that is in force.
    references_wanted: int = 0  # Workers that set out to check the whole model.
    references_lost: int = 0  # Those of them whose check has ended for good.
    pending: int = 0  # Checks that wait in the queue.
    part_pending: int = 0  # Tokens that wait for the reference.
    # The requests that those are of, and the ones whose checks a shutdown dropped.
    pending_requests: tuple[str, ...] = ()
    sampler_tokens: int = 0
    sampler_causes: dict[str, int] = field(default_factory=dict)  # Its bugs.
    sampler_skipped: dict[str, int] = field(default_factory=dict)  # Tokens, by the reason's words.
    sampler_unrecorded: int = 0  # Steps.

    @property
    def sampler_bugs(self) -> dict[str, int]:
        """The sampler's failures by verdict, as the other counters have theirs."""
        return {Verdict.BUG.value: sum(self.sampler_causes.values())}

    @property
    def failures(self) -> list[Verdict]:
        """The failing verdicts that were counted, in attention or in a part."""
        counters = (self.verdicts, self.part_verdicts, self.sampler_bugs)
        return [verdict for verdict in FAILURES if any(each.get(verdict) for each in counters)]

    def count(self, finding: Finding) -> None:
        self.verdicts[finding.verdict.value] = self.verdicts.get(finding.verdict, 0) + 1
        for cause in finding.causes[:1]:
            self.causes[cause] = self.causes.get(cause, 0) + 1
        self.worst_ratio = max(self.worst_ratio, finding.budget_ratio)

    def copy(self) -> "Status":
        """Copy the counters, also while another thread counts."""
        return dataclasses.replace(
            self,
            verdicts=self.verdicts.copy(),
            causes=self.causes.copy(),
            skipped=self.skipped.copy(),
            part_verdicts=self.part_verdicts.copy(),
            part_causes=self.part_causes.copy(),
            part_skipped=self.part_skipped.copy(),
            asked=self.asked.copy(),
            sampler_causes=self.sampler_causes.copy(),
            sampler_skipped=self.sampler_skipped.copy(),
        )

    @classmethod
    def total(cls, parts: Iterable["Status"]) -> "Status":
        parts = list(parts)
        return cls(
            verdicts=_added(part.verdicts for part in parts),
            causes=_added(part.causes for part in parts),
            skipped=_added(part.skipped for part in parts),
            dropped=sum(part.dropped for part in parts),
            unrecorded=sum(part.unrecorded for part in parts),
            errors=sum(part.errors for part in parts),
            worst_ratio=max((part.worst_ratio for part in parts), default=0.0),
            part_verdicts=_added(part.part_verdicts for part in parts),
            part_causes=_added(part.part_causes for part in parts),
            part_tokens=sum(part.part_tokens for part in parts),
            part_skipped=_added(part.part_skipped for part in parts),
            part_unrecorded=sum(part.part_unrecorded for part in parts),
            references=sum(part.references for part in parts),
            asked=_added(part.asked for part in parts),
            paused=sum(part.paused for part in parts),
            paused_steps=sum(part.paused_steps for part in parts),
            control=max((part.control for part in parts), default=0.0),
            references_wanted=sum(part.references_wanted for part in parts),
            references_lost=sum(part.references_lost for part in parts),
            pending=sum(part.pending for part in parts),
            part_pending=sum(part.part_pending for part in parts),
            pending_requests=tuple(name for part in parts for name in part.pending_requests),
            sampler_tokens=sum(part.sampler_tokens for part in parts),
            sampler_causes=_added(part.sampler_causes for part in parts),
            sampler_skipped=_added(part.sampler_skipped for part in parts),
            sampler_unrecorded=sum(part.sampler_unrecorded for part in parts),
        )


def _added(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for part in counts:
        total += Counter(part)
    return dict(total)


@dataclass(frozen=True)
class Plan:
    """A line of `requests.jsonl`: what a worker set out to check of a request, in full.

    A request's lines add up. A report holds its records against their sum, and so finds the checks
    that are still waiting or were lost, whatever the reason.
    """

    request: str
    prompt_tokens: int = 0
    first_position: int | None = None  # The tokens before it came from a cache.
    steps: int = 0  # Each is to be checked in every decoder layer.
    part_tokens: int = 0  # To be judged through the whole model.
    images: int = 0  # Different ones in its prompt.
    images_encoded: int = 0  # The others came from a cache.
    refusal: str | None = None  # An `Ask`, if it asked in vain.
    vision_checks: int = 0  # One for each call of a vision layer that may hold its images.
    left_out: str | None = None  # A `RowSkip`, if the whole model can judge no token of a step.

    def __add__(self, other: "Plan") -> "Plan":
        positions = [x for x in (self.first_position, other.first_position) if x is not None]
        return Plan(
            request=self.request,
            prompt_tokens=max(self.prompt_tokens, other.prompt_tokens),
            first_position=min(positions, default=None),
            steps=self.steps + other.steps,
            part_tokens=self.part_tokens + other.part_tokens,
            images=max(self.images, other.images),
            images_encoded=self.images_encoded + other.images_encoded,
            refusal=self.refusal or other.refusal,
            vision_checks=self.vision_checks + other.vision_checks,
            left_out=self.left_out or other.left_out,
        )


def add_plan(plans: dict[str, Plan], key: str, plan: Plan) -> None:
    plans[key] = plans[key] + plan if key in plans else plan


@dataclass(frozen=True)
class Versioned:
    """The one field that every format has."""

    format_version: int


def require_known_format(source: object, stored: Versioned, newest: int = FORMAT_VERSION) -> None:
    if stored.format_version > newest:
        raise InputError(
            f"{source} has format version {stored.format_version}, and this vllm_toy reads up to "
            f"{newest}; upgrade vllm_toy to open it"
        )


def installed_versions() -> dict[str, str]:
    """The versions of the packages that bear on a result, found without importing them."""
    names = ("vllm", "vllm_gaudi", "torch", "transformers", "triton", "habana_torch_plugin")
    found = {name: package.version for name in names for package in distributions(name=name)}
    return {"vllm_toy": __version__, **found}


def plain(value: object) -> object:
    """Turn dataclasses into what strict JSON can hold. Infinity becomes the string "inf"."""
    if dataclasses.is_dataclass(value):
        value = {item.name: getattr(value, item.name) for item in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def to_line(value: object) -> bytes:
    return json.dumps(plain(value), separators=(",", ":")).encode() + b"\n"
