"""Adds shadow mode's counters to the API server's own `/metrics`."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vllm_toy.log import logger
from vllm_toy.oracle.causes import CAUSES
from vllm_toy.oracle.finding import Verdict
from vllm_toy.trace.parts import RowSkip
from vllm_toy.trace.schema import STATUS_METHOD, Ask, Skip, Status

# Workers answer between steps. A scrape does not wait out a long one, and gets older numbers.
_PATIENCE_SECONDS = 2.0

_Headers = list[tuple[bytes, bytes]]


async def _ask_workers(client: Any) -> list[Status]:
    core = client.engine_core
    if hasattr(core, "call_utility_all_async"):  # Data parallelism: collective_rpc asks one engine.
        engines = await core.call_utility_all_async("collective_rpc", STATUS_METHOD, None, (), None)
    else:
        engines = [await client.collective_rpc(STATUS_METHOD)]
    answers = [answer for workers in engines for answer in workers]
    return msgspec.convert(answers, list[Status], strict=False)  # So that "inf" is a number.


def _counter(name: str, text: str, value: int) -> Metric:
    return CounterMetricFamily(f"vllm_toy_shadow_{name}", text, value)


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"vllm_toy_shadow_{name}", text, value)


def _by_label(
    name: str, text: str, label: str, values: Iterable[str], counts: dict[str, int]
) -> Metric:
    family = CounterMetricFamily(f"vllm_toy_shadow_{name}", text, labels=[label])
    # Every series exists from the start, or `increase` would miss its first step.
    for value in values:
        family.add_metric([str(value)], counts.get(value, 0))
    return family


def _families(status: Status) -> Iterator[Metric]:
    yield _by_label("checks", "Checks, by verdict.", "verdict", Verdict, status.verdicts)
    yield _by_label("causes", "Failed checks, by likeliest cause.", "cause", CAUSES, status.causes)
    text = "Checks that were planned and not made, by reason."
    yield _by_label("skipped", text, "reason", Skip, status.skipped)
    yield _counter("dropped", "Checks dropped by a full queue or a shutdown.", status.dropped)
    text = "Findings that the disk cap or a disk error kept out of the trace."
    yield _counter("unrecorded", text, status.unrecorded)
    yield _counter("errors", "Errors inside shadow mode itself.", status.errors)
    text = "The largest error of any row, over its rounding budget."
    yield _gauge("worst_budget_ratio", text, status.worst_ratio)
    yield from _whole_model_families(status)
    text = "Tokens on which the sampler was checked."
    yield _counter("sampler_tokens", text, status.sampler_tokens)
    text = "Tokens that were chosen for the sampler's check, and could not be judged."
    yield _counter("sampler_skipped", text, sum(status.sampler_skipped.values()))
    text = "Requests that asked to be checked in full, by what became of them."
    yield _by_label("asked", text, "outcome", Ask, status.asked)
    yield _gauge("paused_workers", "Workers whose checks are paused.", status.paused)


def _whole_model_families(status: Status) -> Iterator[Metric]:
    # The sampler's passes stay out of these, or they would hide that the model is unchecked.
    text = "Checks of the whole model's parts, and failed checks of the sampler, by verdict."
    verdicts = Counter(status.part_verdicts) + Counter(status.sampler_bugs)
    yield _by_label("part_checks", text, "verdict", Verdict, verdicts)
    text = "Failed checks of parts, by likeliest cause."
    causes = Counter(status.part_causes) + Counter(status.sampler_causes)
    yield _by_label("part_causes", text, "cause", CAUSES, causes)
    yield _counter("part_tokens", "Tokens checked through the whole model.", status.part_tokens)
    text = "Sampled tokens that were left out of some parts or all, by reason."
    yield _by_label("part_skipped", text, "reason", RowSkip, status.part_skipped)
    text = "Passes over the whole model that the disk cap or a disk error kept out of the trace."
    yield _counter("part_unrecorded", text, status.part_unrecorded)
    text = "Running processes of the reference for the whole model."
    yield _gauge("references", text, status.references)
    text = "Workers that set out to check the whole model."
    yield _gauge("references_wanted", text, status.references_wanted)
    text = "Workers whose check of the whole model started, and has ended for good."
    yield _gauge("references_lost", text, status.references_lost)


def _without(headers: _Headers, *names: bytes) -> _Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


class MetricsMiddleware:
    """Appends our counters to the page of `/metrics`.

    With several API servers, vLLM's own registry takes no collectors.
    """

    def __init__(self, app: Any) -> None:
        self._app = app
        self._status = Status()
        self._refresh: asyncio.Task[None] | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def collect(self) -> Iterator[Metric]:
        return _families(self._status)

    async def _update(self, client: Any) -> None:
        try:
            self._status = Status.total(await _ask_workers(client))
        except Exception as error:
            logger.warning("Shadow mode's counters could not be read from the workers: %r", error)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or scope["method"] != "GET" or path.rstrip("/") != "/metrics":
            return await self._app(scope, receive, send)
        if self._refresh is None or self._refresh.done():
            self._refresh = asyncio.create_task(self._update(scope["app"].state.engine_client))
        await asyncio.wait([self._refresh], timeout=_PATIENCE_SECONDS)
        ours = generate_latest(self._registry)

        async def append(message: dict[str, Any]) -> None:
            if "headers" in message:
                message["headers"] = _without(message["headers"], b"content-length")
            elif not message.get("more_body"):
                message["body"] = message.get("body", b"") + ours
            await send(message)

        # Only plain, uncompressed text can be appended to.
        headers = _without(scope["headers"], b"accept", b"accept-encoding")
        await self._app({**scope, "headers": headers}, receive, append)
