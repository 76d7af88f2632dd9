"""Requests and answers, and the sending of a workload that accounts for every missing answer."""

import enum
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from vllm_toy.errors import EngineLost, RequestRefused
from vllm_toy.results.skipped import Reason, Skipped

if TYPE_CHECKING:
    from torch import Tensor

    from vllm_toy.reference.checkpoint import Checkpoint
    from vllm_toy.reference.media_files import Media
    from vllm_toy.reference.model import ReferenceModel
    from vllm_toy.reference.text import TextOptions
    from vllm_toy.trace.engine_runs import RecordedRun
    from vllm_toy.verification.workload.plan import Workload

NUM_LOGPROBS = 20  # The most that vLLM gives by default.
MAX_SCORED = 128  # Positions of one request. Each costs a row of the whole vocabulary.
TOKENS_IN_A_GROUP = 2560  # They share one read of the weights. Memory does not grow beyond them.
MIN_LOGPROBS = 5  # Fewer are too few to judge a token by.
MINUS_INFINITY = -9999.0  # As a server spells that logprob.
DEFAULT_TIMEOUT = 120.0  # Seconds without a token, after which an engine has stalled.
# Is told the step's title, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]
_TOKENS_PER_IMAGE = 1000  # Roughly, and only to scale the timeout and the estimate.
_TOKENS_IN_A_TIMEOUT = 2048  # What an engine whose pace is not known yet has to manage.
_QUADRATIC_FROM = 16384  # From about this length, attention takes most of a prefill's time.
LARGEST_STEP = 2**15  # In tokens. The workload fills no larger one.
_MAX_NAMED = 3
_STOPS = ("stop", "stop_token_ids", "structured_outputs")


@dataclass(frozen=True)
class Limits:
    """The sizes at which an engine changes its path. The defaults are for what a server hides."""

    max_model_len: int
    block_size: int = 16
    max_num_batched_tokens: int | None = None  # Longer prompts are chunked. None if not known.
    has_chunked_prefill: bool = True
    max_num_seqs: int = 256
    has_prefix_cache: bool = True
    max_media: Mapping[str, int] = field(default_factory=dict)  # In one request, by modality.
    why_no_prompt_logprobs: str | None = None  # If no request may ask for them.
    edges: tuple[int, ...] = ()  # The numbers of tokens that a step is padded to.
    is_gentle: bool = False  # It may be in production, and gets only a few short texts at a time.
    text: "TextOptions | None" = None  # How it reads text and chats. None if it takes only ids.
    # The keywords of `SamplingParams` that it refuses or dies on, with the reasons.
    unusable_settings: Mapping[str, str] = field(default_factory=dict)
    # Why a grammar may not bind an answer from its first token on, if so.
    why_grammars_wait: str | None = "a server does not tell whether a reasoning parser delays them"
    can_interrupt: bool = False  # Whether its requests may be preempted, and its caches reset.
    num_drafts: int = 0  # In each step of speculation.
    has_raw_logprobs: bool = True  # No penalty changes them.
    has_connector: bool = False  # A KV connector.
    takes_embeddings: bool = False  # In place of a prompt's tokens.
    samples_long_prompts: bool = False  # Their parts can be judged on a sample of the rows.
    is_server: bool = False  # It takes media only as files in a chat.
    resamples_sound: bool = True  # It has the library for that.


class Depth(enum.StrEnum):
    """How much of a request the reference model judges."""

    PARTS = "parts"  # Its logprobs, and every part.
    OUTPUTS = "outputs"  # Its logprobs, and its parts only if those are in doubt.
    NONE = "none"  # It needs no logprobs, and the model's activations are not recorded.


@dataclass(frozen=True, eq=False)
class Request:
    """One request of the workload."""

    name: str  # Unique, and fit to show.
    prompt: tuple[int, ...] | str  # Text, with the processor's placeholders, only with media.
    max_tokens: int
    salt: str  # Requests with the same `cache_salt` may share a prefix.
    scores_prompt: bool = True  # Asking for `prompt_logprobs` skips the prefix cache.
    media: tuple["Media", ...] = ()  # In the order of their placeholders.
    traits: tuple[str, ...] = ()  # The paths that it is meant to take.
    joins_late: bool = False  # It is sent once another of its wave has finished.
    batch_size: int = 1  # How many requests are in flight together with it, itself included.
    depth: Depth = Depth.PARTS
    embedded: range = range(0)  # These tokens of the prompt are sent as their embeddings.
    twin_of: str | None = None  # Without a reference: the request whose tokens it runs again.
    # Keywords of vLLM's `SamplingParams`, as JSON values. By default it is greedy and ignores EOS.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    # The fields of an OpenAI request that decide its prompt, as JSON values: `messages` with
    # `tools` and the like, or a `prompt`. Media are data URLs. If it is given, the engine gets it
    # as a server would, and `prompt` and `media` are only what transformers makes of it.
    body: Mapping[str, Any] | None = None
    streams: bool = False  # Its text comes in pieces. Only with a `body`.
    is_optional: bool = False  # Its refusal bars no pass, since not every engine takes tools.
    is_offline: bool = False  # Its `body` goes through `LLM.generate` or `LLM.chat` instead.
    # The prompts that are right for its `body`, with each image's tokens. Empty if none is known.
    expected: tuple[tuple[int, ...], ...] = ()
    served: tuple[int, ...] = ()  # An answer that it got earlier, by the user's file.
    processor_options: Mapping[str, Any] = field(default_factory=dict)  # Its `mm_processor_kwargs`.
    media_options: Mapping[str, Any] = field(default_factory=dict)  # Its `media_io_kwargs`.

    @property
    def may_stop(self) -> bool:
        """Whether something may end it before its `max_tokens`."""
        has_stops = any(self.sampling.get(name) for name in _STOPS)
        return has_stops or not self.sampling.get("ignore_eos", True)

    @property
    def rough_length(self) -> int:
        """About how many tokens the prompt has, with its media."""
        return len(self.prompt) + _TOKENS_PER_IMAGE * len(self.media)


# Requests that are sent together. The next wave waits for them to finish.
Wave = Sequence[Request]


@dataclass(frozen=True, eq=False)
class Answer:
    """What an engine or a server gave for a `Request`."""

    request: Request
    prompt: tuple[int, ...]  # As the engine ran it, with each image's tokens.
    generated: tuple[int, ...]
    # The likeliest successors of the token at each position, as {token id: logprob}.
    logprobs: dict[int, dict[int, float]]
    num_cached: int = 0  # Prompt tokens that came from the prefix cache.
    request_id: str = ""  # The scheduler's id starts with it, and may have a suffix.
    pieces: tuple[str, ...] | None = None  # Its text, if it has a `body`. Several if it streams.
    # The texts that came with the logprobs, by position and token id. Only with a `body`.
    token_texts: dict[int, dict[int, str]] = field(default_factory=dict)
    finish_reason: str | None = None  # "stop" or "length", if it is known.
    ranks: tuple[int, ...] = ()  # Of the generated tokens among their logprobs, if it tells those.
    siblings: tuple[tuple[int, ...], ...] = ()  # The tokens of the other answers, with `n` above 1.
    # Inputs of the reference's model that replace its processor's, to follow the engine's rounding.
    media_inputs: Mapping[str, "Tensor"] = field(default_factory=dict)

    @property
    def fed(self) -> tuple[int, ...]:
        """The tokens that went through the model."""
        return self.prompt + self.generated[:-1]


@dataclass(frozen=True)
class Exchange:
    """All that the parts around the model are judged by."""

    checkpoint: "Checkpoint"
    answers: Sequence[Answer]
    recorded: "RecordedRun | None" = None  # A server leaves none.
    reference: "ReferenceModel | None" = None


@dataclass(frozen=True)
class Wait:
    """What an engine is working on, and how long it may stay silent."""

    requests: tuple[str, ...]
    seconds: float

    def ended_by(self, why: str) -> Skipped:
        names = ", ".join(repr(name) for name in self.requests[:_MAX_NAMED])
        if len(self.requests) > _MAX_NAMED:
            names += f" and {len(self.requests) - _MAX_NAMED:,} more"
        where = f", while it ran {names}" if names else ""
        return Skipped(Reason.ENGINE_LOST, "the rest of the workload", why + where)


class Watchdog:
    """Decides when silence is a stall. A slow device gets more time for a long prompt.

    `announce` is told of each wait, and of None once the engine has nothing to do.
    """

    def __init__(
        self,
        timeout: float = DEFAULT_TIMEOUT,
        announce: Callable[[Wait | None], None] = lambda wait: None,
    ) -> None:
        self._timeout = timeout
        self._announce = announce
        self._seconds_spent = 0.0
        self._tokens_done = 0
        self.wait = Wait((), timeout)

    def allow(self, requests: Iterable[Request] = ()) -> float:
        """Begin to wait for these requests. Return for how many seconds."""
        lengths = {x.name: x.rough_length + x.max_tokens for x in requests}
        longest = max(lengths.values(), default=0)
        # In tokens of a short request. One step may hold many prompts.
        in_a_step = max(longest, min(sum(lengths.values()), LARGEST_STEP))
        work = in_a_step * max(1, longest / _QUADRATIC_FROM)
        if self._tokens_done:
            seconds = self._timeout + 2 * work * self._seconds_spent / self._tokens_done
        else:
            seconds = self._timeout * max(1, work / _TOKENS_IN_A_TIMEOUT)
        self.wait = Wait(tuple(lengths), seconds)
        self._announce(self.wait)
        return self.wait.seconds

    def learn(self, answers: Iterable[Answer], seconds: float) -> None:
        self._seconds_spent += seconds
        self._tokens_done += sum(len(answer.fed) for answer in answers)

    def rest(self) -> None:
        self._announce(None)


class Client(Protocol):
    """An engine or a server that can be asked."""

    def ask(self, wave: Wave, watchdog: Watchdog) -> Iterator[Answer | Skipped]:
        """Yield each answer as it comes, or why there is none. It may raise `EngineLost`."""


def unanswered(request: Request, refusal: RequestRefused) -> Skipped:
    if request.is_optional:
        return Skipped(Reason.UNSUPPORTED, request.name, str(refusal))
    return Skipped(Reason.REQUEST_REFUSED, f"the request {request.name!r}", str(refusal))


@dataclass
class Replies:
    """All that came back from a workload."""

    answers: list[Answer] = field(default_factory=list)  # Those with something to judge.
    gaps: list[Skipped] = field(default_factory=list)
    is_engine_lost: bool = False

    def lose_engine(self, wait: Wait, error: EngineLost) -> None:
        self.gaps.append(wait.ended_by(str(error)))
        self.is_engine_lost = True


def ask_all(
    client: Client,
    workload: "Workload",
    watchdog: Watchdog,
    progress: Progress | None,
    title: str,
    after_wave: Callable[[], None] | None = None,
) -> Replies:
    """Send the workload, wave by wave. If the engine is lost, the answers until then are kept."""
    replies = Replies()
    for done, wave in enumerate(workload.waves):
        if progress is not None:
            progress(title, done, len(workload.waves))
        start = time.monotonic()
        answers = []
        try:
            for reply in client.ask(wave, watchdog):
                if isinstance(reply, Skipped):
                    replies.gaps.append(reply)
                else:
                    answers.append(reply)
            if after_wave is not None:
                after_wave()
        except EngineLost as error:
            replies.lose_engine(watchdog.wait, error)
        watchdog.learn(answers, time.monotonic() - start)
        places = {request: place for place, request in enumerate(wave)}
        for answer in sorted(answers, key=lambda answer: places[answer.request]):
            _account_for(answer, workload.vocab_size, replies)
        if replies.is_engine_lost:
            break
    watchdog.rest()
    return replies


def _account_for(answer: Answer, vocab_size: int, replies: Replies) -> None:
    """Keep the positions that can be judged. Any other that was asked for bars a pass."""
    request = answer.request
    usable = {
        position: row
        for position, row in answer.logprobs.items()
        if 0 <= position < len(answer.fed) and len(row) >= MIN_LOGPROBS
    }
    first = 0 if request.scores_prompt else len(answer.prompt) - 1
    tokens = [*answer.generated, *(token for row in usable.values() for token in row)]
    why = None
    if not all(0 <= token < vocab_size for token in tokens):
        why = "the reply has tokens outside the checkpoint's vocabulary"
        usable = {}
    elif len(answer.generated) < request.max_tokens and not request.may_stop:
        why = "the reply has fewer tokens than were asked for"
    elif request.depth != Depth.NONE and not usable.keys() >= set(range(first, len(answer.fed))):
        why = "the reply lacks logprobs that were asked for"
    if why is not None:
        replies.gaps.append(
            Skipped(Reason.INCOMPLETE_REPLY, f"the whole reply to {request.name!r}", why)
        )
    if request.depth != Depth.NONE and request.sampling.get("structured_outputs"):
        # vLLM applies a grammar's mask before it takes even the raw logprobs.
        usable = {at: row for at, row in usable.items() if at < len(answer.prompt) - 1}
    if answer.generated and (usable or request.depth == Depth.NONE):
        replies.answers.append(replace(answer, logprobs=usable))
