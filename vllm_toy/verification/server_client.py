"""Asks a running server, through vLLM's APIs for completions and chats."""

import math
import os
import queue
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from typing import TypeVar

import httpx
import msgspec

from vllm_toy.errors import EngineLost, InputError, RequestRefused, UnsupportedError
from vllm_toy.results.skipped import Skipped
from vllm_toy.verification.exchange import (
    MIN_LOGPROBS,
    MINUS_INFINITY,
    NUM_LOGPROBS,
    Answer,
    Depth,
    Request,
    Watchdog,
    Wave,
    unanswered,
)

T = TypeVar("T")

_CONNECT_SECONDS = 10
MAX_CONNECTIONS = 32
GENTLE_CONNECTIONS = 4  # For a server that may be in production.
_CAP = re.compile(r"logprobs.*max allowed: (\d+)")
_CACHE_INFO = re.compile(r"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)
# A server fills in whatever is left out from the model's generation_config.json.
_GREEDY = {
    "temperature": 0,
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "ignore_eos": True,
    "skip_special_tokens": True,
}


@dataclass(frozen=True)
class ModelCard:
    id: str
    root: str | None = None  # The checkpoint, as the server was given it.
    parent: str | None = None  # Set for a LoRA adapter.
    max_model_len: int | None = None


@dataclass(frozen=True)
class _Models:
    data: list[ModelCard]


@dataclass(frozen=True)
class _Logprob:
    logprob: float | None  # JSON has no NaN.
    decoded_token: str | None = None


_PromptLogprobs = list[dict[int, _Logprob] | None]


@dataclass(frozen=True)
class _ChatToken:
    token: str
    logprob: float | None
    top_logprobs: tuple["_ChatToken", ...] = ()


@dataclass(frozen=True)
class _Logprobs:
    tokens: tuple[str, ...] = ()
    top_logprobs: list[dict[str, float | None] | None] | None = None
    content: list[_ChatToken] | None = None  # A chat has this in place of both.

    @property
    def rows(self) -> list[dict[str, float | None] | None]:
        if self.content is None:
            return self.top_logprobs or []
        return [{x.token: x.logprob for x in (*row.top_logprobs, row)} for row in self.content]


@dataclass(frozen=True)
class _Choice:
    text: str | None = None
    finish_reason: str | None = None
    token_ids: tuple[int, ...] | None = None
    prompt_token_ids: tuple[int, ...] | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: _PromptLogprobs | None = None


@dataclass(frozen=True)
class _PromptDetails:
    cached_tokens: int | None = None


@dataclass(frozen=True)
class _Usage:
    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


@dataclass(frozen=True)
class _Completion:
    choices: list[_Choice]
    usage: _Usage | None = None
    # A chat has these here, and not in its choice.
    prompt_token_ids: tuple[int, ...] | None = None
    prompt_logprobs: _PromptLogprobs | None = None


class Server:
    """An HTTP connection to a server, whose failures become our own errors."""

    def __init__(self, url: str, timeout: float) -> None:
        self._timeout = timeout
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InputError(f"--url is not an address: {error}") from None
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise InputError("--url must start with http:// or https://, and name a host")
        root = re.sub(r"(/v1(/completions)?)?/*$", "", parsed.path, count=1)
        base = parsed.copy_with(path=root or "/", query=None, fragment=None)
        self.address = str(base.copy_with(userinfo=b"")).rstrip("/")  # Fit to go into a report.
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("OPENAI_API_KEY has characters that a header cannot hold")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = httpx.Client(base_url=base, headers=headers)

    def close(self) -> None:
        self._http.close()

    def models(self) -> list[ModelCard]:
        return self.call("/v1/models", _Models).data

    def cache_settings(self) -> dict[str, str]:
        """Read the cache's settings from the server's metrics, if it shows those."""
        found = _CACHE_INFO.search(self._send("/metrics").text)
        return dict(re.findall(r'(\w+)="([^"]*)"', found[1])) if found else {}

    def has_drafts(self) -> bool:
        """Whether the server's metrics show speculative decoding."""
        return "vllm:spec_decode_" in self._send("/metrics").text

    def call(
        self, path: str, kind: type[T], body: dict[str, object] | None = None, seconds: float = 0
    ) -> T:
        """Send a request and decode the reply. `seconds` replaces the timeout."""
        return self._decoded(path, kind, self._accepted(path, body, seconds))

    def stream(self, path: str, kind: type[T], body: dict[str, object], seconds: float) -> list[T]:
        """As `call`, for a reply of server-sent events. It returns once all have come."""
        lines = self._accepted(path, body, seconds).splitlines()
        events = [
            line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:")
        ]
        return [self._decoded(path, kind, event) for event in events if event != b"[DONE]"]

    def _accepted(self, path: str, body: dict[str, object] | None, seconds: float) -> bytes:
        response = self._send(path, body, seconds)
        if response.status_code in (401, 403):
            advice = "it refused OPENAI_API_KEY" if self._key else "set OPENAI_API_KEY"
            raise InputError(f"{self.address} answered {response.status_code}: {advice}")
        if not response.is_success and "not JSON compliant" in response.text:
            raise RequestRefused(
                "the server cannot send its logprobs, since they hold NaN or infinity. "
                "That is a fault in itself; without --url, the part that causes it can be found"
            )
        if not response.is_success:
            text = " ".join(response.text.split())[:400]
            kind_of_error = EngineLost if response.is_server_error else RequestRefused
            raise kind_of_error(f"{self.address}{path} answered {response.status_code}: {text}")
        return response.content

    def _decoded(self, path: str, kind: type[T], content: bytes) -> T:
        try:
            return msgspec.json.decode(content, type=kind)
        except msgspec.DecodeError as error:
            raise RequestRefused(
                f"{self.address}{path} does not answer as vLLM does: {error}"
            ) from None

    def _send(
        self, path: str, body: dict[str, object] | None = None, seconds: float = 0
    ) -> httpx.Response:
        timeout = httpx.Timeout(seconds or self._timeout, connect=_CONNECT_SECONDS)
        method = "GET" if body is None else "POST"
        try:
            return self._http.request(method, path, json=body, timeout=timeout)
        except httpx.ReadTimeout:
            raise EngineLost.after(seconds or self._timeout) from None
        except httpx.RequestError as error:
            reason = str(error) or type(error).__name__
            raise EngineLost(f"no answer from {self.address}: {reason}") from None


class ServerClient:
    """Asks a server for completions, once small probes have shown what logprobs it gives."""

    def __init__(
        self, server: Server, model: str, probe: tuple[int, ...], is_gentle: bool = True
    ) -> None:
        self._max_in_flight = GENTLE_CONNECTIONS if is_gentle else MAX_CONNECTIONS
        self._server = server
        self._model = model
        self._probe = probe
        self.num_logprobs = NUM_LOGPROBS
        self.tells_cache_hits = False
        self.returns_token_ids = False  # Without them, it cannot be sent text.
        try:
            answer = self._send_probe(scores_prompt=False)
        except RequestRefused as refusal:
            cap = _CAP.search(str(refusal))
            if cap is None:
                raise
            self.num_logprobs = _enough(int(cap[1]))
            answer = self._send_probe(scores_prompt=False)
        given = len(answer.logprobs.get(len(probe) - 1, ()))
        self.num_logprobs = _enough(min(given, self.num_logprobs))

    def why_no_prompt_logprobs(self) -> str | None:
        """Ask for a prompt's logprobs, which kills some servers, and say why there are none."""
        try:
            answer = self._send_probe(scores_prompt=True)
        except RequestRefused as refusal:
            return str(refusal)
        return None if 0 in answer.logprobs else "the server ignores prompt_logprobs"

    def _send_probe(self, scores_prompt: bool) -> Answer:
        request = Request("probe", self._probe, 1, salt="probe", scores_prompt=scores_prompt)
        try:
            return self._complete(request)
        except EngineLost as error:
            asked = " with prompt_logprobs" if scores_prompt else ""
            raise EngineLost(f"a first small request{asked} failed: {error}") from None

    def ask(self, wave: Wave, watchdog: Watchdog) -> Iterator[Answer | Skipped]:
        done: queue.SimpleQueue[tuple[Request, Answer | Exception]] = queue.SimpleQueue()
        is_lost = threading.Event()

        def complete(request: Request, seconds: float) -> None:
            try:
                if not is_lost.is_set():
                    done.put((request, self._complete(request, seconds)))
            except Exception as error:
                if not isinstance(error, RequestRefused):
                    is_lost.set()
                done.put((request, error))

        def send(requests: list[Request]) -> None:
            for request in requests:
                pool.apply_async(complete, (request, watchdog.allow([request])))

        # Unlike an executor's threads, these do not keep an interrupted command waiting.
        with ThreadPool(min(len(wave), self._max_in_flight)) as pool:
            send([request for request in wave if not request.joins_late])
            for count in range(len(wave)):
                request, reply = done.get()
                watchdog.allow([request])  # So that a loss is told with this request's name.
                if isinstance(reply, RequestRefused):
                    yield unanswered(request, reply)
                elif isinstance(reply, Exception):
                    raise reply
                else:
                    yield reply
                if count == 0:
                    send([request for request in wave if request.joins_late])

    def _complete(self, request: Request, seconds: float = 0) -> Answer:
        if request.body is None and isinstance(request.prompt, str):
            raise UnsupportedError("the completions API takes no images")
        body = self._body(request)
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        if body.get("stream"):
            chunks = self._server.stream(path, _Completion, body, seconds)
        else:
            chunks = [self._server.call(path, _Completion, body, seconds)]
        answer = _answer(request, chunks)
        usage = chunks[-1].usage or _Usage()
        if usage.prompt_tokens not in (None, len(answer.prompt)):
            raise RequestRefused(
                f"the server ran {usage.prompt_tokens} tokens for a prompt of {len(answer.prompt)}"
            )
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        self.tells_cache_hits |= cached is not None
        self.returns_token_ids |= chunks[0].choices[0].prompt_token_ids is not None
        return replace(answer, num_cached=cached or 0)

    def _body(self, request: Request) -> dict[str, object]:
        body: dict[str, object] = {
            **_GREEDY,
            **(request.body or {"prompt": request.prompt}),
            "model": self._model,
            "max_tokens": request.max_tokens,
            "cache_salt": request.salt,
            "return_tokens_as_token_ids": True,
            "return_token_ids": True,
        }
        body |= request.sampling
        if "messages" not in body and request.streams:
            body["stream"] = True
        if _has_logprobs(request):
            count = self.num_logprobs
            is_chat = "messages" in body
            body |= {"logprobs": True, "top_logprobs": count} if is_chat else {"logprobs": count}
            if request.scores_prompt and request.depth != Depth.NONE:
                body["prompt_logprobs"] = count
                body.pop("stream", None)  # vLLM does not stream them.
        return body


def _has_logprobs(request: Request) -> bool:
    """Without a body they are always asked for, since older servers give ids in no other way."""
    return request.body is None or request.depth != Depth.NONE or "logprobs" in request.sampling


def _enough(num_logprobs: int) -> int:
    if num_logprobs < MIN_LOGPROBS:
        raise UnsupportedError(
            f"the server gives {num_logprobs} logprobs for a token, and judging takes "
            f"{MIN_LOGPROBS}. Start it with --max-logprobs {NUM_LOGPROBS}"
        )
    return num_logprobs


def _token(text: str) -> int:
    found = re.fullmatch(r"token_id:(\d+)", text, re.ASCII)
    if found is None:
        raise RequestRefused(
            "the server ignores return_tokens_as_token_ids, so its tokens cannot be told apart"
        )
    return int(found[1])


def _number(logprob: float | None) -> float:
    if logprob is None:
        return math.nan
    return -math.inf if logprob == MINUS_INFINITY else logprob


def _answer(request: Request, chunks: Sequence[_Completion]) -> Answer:
    """Join a reply's chunks. Only a streamed one has several."""
    choices = [choice for chunk in chunks for choice in chunk.choices[:1]]
    if not choices or not chunks[0].choices:
        raise RequestRefused("the server's reply has no choices")
    listed = [choice.logprobs for choice in choices if choice.logprobs is not None]
    tops = [row for logprobs in listed for row in logprobs.rows]
    if _has_logprobs(request) and not tops:
        raise RequestRefused("the server returns no logprobs, so there is nothing to judge")
    if request.body is None:
        prompt = request.prompt
        generated = tuple(_token(text) for logprobs in listed for text in logprobs.tokens)
    else:
        prompt = chunks[0].prompt_token_ids or choices[0].prompt_token_ids or ""
        generated = tuple(token for choice in choices for token in choice.token_ids or ())
    if isinstance(prompt, str):
        raise RequestRefused("the server ignores return_token_ids, so its prompt is not known")
    rows: dict[int, dict[int, float]] = {}
    texts: dict[int, dict[int, str]] = {}  # Generated tokens are named by their ids instead.
    # The API files logprobs under the token that they predict; the first token has none.
    for position, scored in enumerate(
        chunks[0].prompt_logprobs or choices[0].prompt_logprobs or (), -1
    ):
        if scored:
            rows[position] = {token: _number(entry.logprob) for token, entry in scored.items()}
            texts[position] = {y: x.decoded_token for y, x in scored.items() if x.decoded_token}
    for position, top in enumerate(tops, len(prompt) - 1):
        if top:
            rows[position] = {_token(text): _number(value) for text, value in top.items()}
    # A chat's text has been through the server's parsers of tools and reasoning.
    has_text = request.body is not None and "messages" not in request.body
    pieces = tuple(choice.text or "" for choice in choices) if has_text else None
    finish_reason = choices[-1].finish_reason
    siblings = tuple(choice.token_ids or () for choice in chunks[0].choices[1:])
    return Answer(
        request,
        prompt,
        generated,
        rows,
        pieces=pieces,
        token_texts={} if request.body is None else texts,
        finish_reason=finish_reason,
        siblings=siblings,
    )
