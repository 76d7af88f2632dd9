"""A completions API in front of transformers, which can be made to misbehave."""

import contextlib
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from scripts.benchmarks.sampler import Sampler
from vllm_toy.oracle.sampler.records import CUT_OFFS, PENALTIES, SamplerSettings

SETTINGS = ("temperature", *CUT_OFFS, *PENALTIES)


@dataclass
class Fake:
    model: torch.nn.Module
    cards: list = field(default_factory=lambda: [{"id": "served", "max_model_len": 24}])
    key: str | None = None
    cap: int = 20
    cuts_silently: bool = False
    refuses: str | None = None  # A field of the request.
    reason: str = "is not supported"
    ignores: str | None = None
    gain: float = 1.0  # Of the logits.
    masked: list = field(default_factory=list)  # Token ids.
    sampler: Sampler = field(default_factory=Sampler)
    metrics: str = ""
    # Is given a completion's number, request and choice. It may alter that, or return a status.
    spoil: Callable = lambda number, body, choice: None
    bodies: list = field(default_factory=list)

    def answer(self, path, authorization, body):
        if self.key is not None and authorization != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        if path == "/v1/models":
            return 200, {"data": self.cards}
        if path == "/metrics":
            return 200, self.metrics
        if path != "/v1/completions":
            return 404, {"detail": "Not Found"}
        self.bodies.append(dict(body))
        if self.refuses in body:
            return 400, {"error": {"message": f"{self.refuses} {self.reason}"}}
        if body["logprobs"] > self.cap and not self.cuts_silently:
            return 400, {"error": {"message": f"logprobs of 20 is over max allowed: {self.cap}"}}
        body.pop(self.ignores, None)
        number = len(self.bodies)
        choice = self._complete(body)
        status = self.spoil(number, body, choice)
        return (status, {"error": "it broke"}) if status else (200, {"choices": [choice]})

    @torch.no_grad()
    def _complete(self, body):
        tokens = list(body["prompt"])
        steps = []
        settings = SamplerSettings(**{x: body[x] for x in SETTINGS if x in body})
        generator = torch.Generator().manual_seed(body.get("seed", hash(body["cache_salt"])))
        for _ in range(body["max_tokens"]):
            logits = self.model(torch.tensor([tokens])).logits[0].float() * self.gain
            logits[-1, self.masked] = -torch.inf
            steps.append(logits[-1])
            scores = self.sampler.scores(logits[-1], settings, tokens[len(body["prompt"]) :])
            noise = torch.empty_like(scores).exponential_(generator=generator)
            drawn = (
                scores.argmax()
                if settings.is_greedy
                else self.sampler.choose(scores, noise, None, 0)
            )
            tokens.append(int(drawn))
        logits[len(body["prompt"]) - 1 :] = torch.stack(steps)
        values, ids = logits.log_softmax(-1).topk(self.cap)
        rows = [dict(zip(*x, strict=True)) for x in zip(ids.tolist(), values.tolist(), strict=True)]
        last = len(body["prompt"]) - 1
        for row, step, token in zip(rows[last:], steps, tokens[last + 1 :], strict=True):
            row.setdefault(token, float(step.log_softmax(-1)[token]))
        spell = "token_id:{}".format if "return_tokens_as_token_ids" in body else chr
        choice = {}
        if "logprobs" in body:
            choice["logprobs"] = {
                "tokens": [spell(token) for token in tokens[last + 1 :]],
                "top_logprobs": [{spell(t): x for t, x in row.items()} for row in rows[last:]],
            }
        if "prompt_logprobs" in body:
            scored = [{t: {"logprob": x} for t, x in row.items()} for row in rows[:last]]
            choice["prompt_logprobs"] = [None, *scored]
        return choice


@contextlib.contextmanager
def listening(fake):
    """Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            status, content = fake.answer(self.path, self.headers["Authorization"], body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
