"""What a run did not check: a code for each reason, its words, and its effect on a pass."""

import enum
from dataclasses import dataclass

_NOT_CHECKED = "Not checked: {what} ({why})."
_COUNTED = "{what}: {count:,}"
_COUNTED_WITH_WHY = "{what}, because {why}: {count:,}"
_MISSING = "Missing: {what}."


class Effect(enum.Enum):
    LISTED = enum.auto()  # A pass stands, and does not cover it.
    WAIVABLE = enum.auto()  # It bars a pass, unless --allow-incomplete accepts that.
    BARS = enum.auto()  # The run set out to check it and lost it. No flag accepts that.


class Reason(enum.StrEnum):
    """Why something was not checked. Its value is the code that `--json` shows."""

    effect: Effect
    words: str  # A template over the fields of `Skipped`.

    def __new__(
        cls, code: str, effect: Effect = Effect.LISTED, words: str = _NOT_CHECKED
    ) -> "Reason":
        reason = str.__new__(cls, code)
        reason._value_ = code
        reason.effect = effect
        reason.words = words
        return reason

    # Beyond the command's reach from the start.
    OUT_OF_SCOPE = "out_of_scope", Effect.LISTED, "Not checked: {what}."
    UNSUPPORTED = "unsupported"
    NO_DEVICE = "no_device"
    NO_REFERENCE = "no_reference"
    NO_TWINS = (
        "no_twins"  # The reference failed too late for the engine to be compared with itself.
    )
    PARTS_HIDDEN = "parts_hidden"  # Then the outputs decide, as on a server.
    ONLY_EAGER = "only_eager", Effect.LISTED, "Checked only in the second engine: {what} ({why})."
    ADAPTERS = "adapters", Effect.WAIVABLE
    PATH_NOT_TAKEN = "path_not_taken"
    NO_LOGPROBS = "no_logprobs"
    UNREAD_INPUT = "unread_input", Effect.LISTED, "Not read from the file: {what}."

    # Asking an engine or a server.
    ENGINE_LOST = "engine_lost", Effect.BARS
    REQUEST_REFUSED = "request_refused", Effect.BARS
    INCOMPLETE_REPLY = "incomplete_reply", Effect.BARS

    # Judging its answers.
    PARTS_LOST = "parts_lost", Effect.BARS
    JUDGING_FAILED = "judging_failed", Effect.BARS
    PARTS_MERGED = "parts_merged"
    LAYERS_MERGED = "layers_merged", Effect.BARS  # Together they say no more than the outputs.
    RANKS_DIVERGED = "ranks_diverged", Effect.BARS
    ROWS_SAMPLED = "rows_sampled"
    ROUTER_TIE = "router_tie"
    NOT_FINITE = "not_finite"
    TOO_NOISY = "too_noisy"
    ENGINE_TOO_NOISY = "engine_too_noisy", Effect.BARS
    UNEXPLAINED_OUTPUTS = "unexplained_outputs", Effect.BARS
    ROWS_LEFT_OUT = "rows_left_out", Effect.LISTED, "{what}"

    # What a trace's checks did not cover.
    NOT_EXERCISED = "not_exercised", Effect.LISTED, "Not exercised: {what}, because {why}."
    NO_CHECK = "no_check", Effect.LISTED, "{what}: unchecked, because {why}"
    NOT_SAMPLED = (
        "not_sampled",
        Effect.LISTED,
        "The request was not sampled, or its checks are still queued. {why}",
    )
    MODEL_PARTLY_CHECKED = (
        "model_partly_checked",
        Effect.LISTED,
        "Some of the time or on some workers, {what} was not checked, because {why}.",
    )
    PAUSED = "paused", Effect.LISTED, _COUNTED
    ASK_REFUSED = "ask_refused", Effect.LISTED, _COUNTED_WITH_WHY
    CHECKS_SKIPPED = "checks_skipped", Effect.LISTED, _COUNTED_WITH_WHY
    TOKENS_SKIPPED = "tokens_skipped", Effect.LISTED, _COUNTED_WITH_WHY
    NO_ROWS = "no_rows", Effect.LISTED, _COUNTED
    DROPPED = "dropped", Effect.LISTED, _COUNTED
    PENDING = "pending", Effect.LISTED, _COUNTED
    UNRECORDED = "unrecorded", Effect.LISTED, _COUNTED
    ERRORS = "errors", Effect.LISTED, _COUNTED  # `Demands` limits their share.

    # What a trace lacks, or holds in a form that this release cannot read.
    MISSING_DATA = "missing_data", Effect.LISTED, _MISSING
    MISSING_RESULTS = "missing_results", Effect.WAIVABLE, _MISSING  # They may hold a failure.
    UNKNOWN_OP = (
        "unknown_op",
        Effect.LISTED,
        "Records of the op {what!r}, which is not understood: {count:,}{why}",
    )
    UNREADABLE_VERDICT = (
        "unreadable_verdict",
        Effect.BARS,
        "A record whose verdict cannot be read may report a failure.",
    )

    # What a diff of two traces did not compare.
    SIDE_LACKS_IT = "side_lacks_it"
    SIDE_LEFT_IT_UNCHECKED = "side_left_it_unchecked"
    SIDE_LACKS_ROWS = "side_lacks_rows"
    NO_SHARED_ROWS = "no_shared_rows"
    TOKENS_DIVERGED = "tokens_diverged"
    UNMATCHED_ROWS = "unmatched_rows", Effect.LISTED, _COUNTED
    UNMATCHED_RUN = (
        "unmatched_run",
        Effect.LISTED,
        "Not compared: {what} shares no row with the other side.",
    )

    # What a start of shadow mode lost.
    WORKER_NOT_STARTED = (
        "worker_not_started",
        Effect.BARS,
        "Shadow mode has not started in the worker of {what}.",
    )
    WORKER_FAILED = "worker_failed", Effect.BARS, "The worker of {what} has errors and no check."
    IDLE_RANKS = "idle_ranks", Effect.BARS, "These ranks have no check: {what}."
    REFERENCE_ENDED = "reference_ended", Effect.BARS, "The check of {what} ended, because {why}."
    REFERENCE_LOST = (
        "reference_lost",
        Effect.BARS,
        "The check of {what} ended; the server's log says why.",
    )
    REFERENCE_IDLE = (
        "reference_idle",
        Effect.BARS,
        "The check of {what} started, and has judged nothing{why}.",
    )
    IDLE_REPLICA = "idle_replica", Effect.BARS, "In {what}: {why}"
    EARLIER_START = "earlier_start", Effect.BARS, "An earlier start is still serving. {why}"

    # What one request lost of its full check.
    FULL_CHECK_REFUSED = (
        "full_check_refused",
        Effect.BARS,
        "It asked for a full check and was refused, because {why}.",
    )
    FROM_CACHE = (
        "from_cache",
        Effect.BARS,
        "{what} came from a cache, and so were not checked. {why}",
    )
    CHECKS_WAITING = (
        "checks_waiting",
        Effect.BARS,
        "Some of its checks are still waiting, or were dropped when the engine stopped.",
    )
    CHECKS_MISSING = (
        "checks_missing",
        Effect.BARS,
        "Planned checks of {what} that are not on record: {count:,}.",
    )
    TOKENS_MISSING = "tokens_missing", Effect.BARS, "The whole model has judged {what}."
    TOKENS_LEFT_OUT = (
        "tokens_left_out",
        Effect.BARS,
        "The whole model left {what} out, because {why}.",
    )


@dataclass(frozen=True)
class Skipped:
    """Something that was not checked. Code decides by `reason`; `what` and `why` are for people."""

    reason: Reason
    what: str
    why: str = ""
    count: int | None = None  # Of `what`, where the reason's words state one.

    @classmethod
    def missing(cls, what: str, may_hide_a_failure: bool = False) -> "Skipped":
        """Something that should be in a trace and is not."""
        return cls(Reason.MISSING_RESULTS if may_hide_a_failure else Reason.MISSING_DATA, what)

    @property
    def bars_a_pass(self) -> bool:
        return self.reason.effect != Effect.LISTED

    @property
    def can_be_waived(self) -> bool:
        return self.reason.effect == Effect.WAIVABLE

    @property
    def has_own_words(self) -> bool:
        """False for those that read "Not checked: what (why)", and so can share a line."""
        return self.reason.words != _NOT_CHECKED

    @property
    def sentence(self) -> str:
        why = self.why if self.has_own_words else self.why.rstrip(".")
        return self.reason.words.format(what=self.what, why=why, count=self.count)

    def __str__(self) -> str:
        return self.sentence if self.has_own_words else f"{self.what}: {self.why}"
