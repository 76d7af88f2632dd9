"""A cheap look at one token in every decoder layer, which tells the planner where to check.

A sweep gives no verdict. It trusts the cache, and has a plain limit where a check has a budget.
"""

import collections
import random
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.caches import KV
from vllm_toy.integration.capture import KernelCall
from vllm_toy.integration.requests import DecoderPhase, RequestState, Segment
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.checker import CheckerJob, JobResult
from vllm_toy.shadow.context import Context, turn_of
from vllm_toy.shadow.decoder.tap import DecoderTap

_SWEEP_BYTES = 2**24  # Of K and V. Longer requests are swept in fewer heads, then fewer layers.
_PHASES: tuple[DecoderPhase, ...] = ("decode", "decode", "decode", "prefill")
# A head's error over its size, above which it gets a check.
_LIMITS = {torch.bfloat16: 0.03, torch.float16: 0.004, torch.float32: 0.0005}
# Each hit raises its layer's limit, so a coarse kernel, or a known bug, soon stops giving more.
_RAISE = 3.0
_SWEEPS_PER_RESET = 1000
# A sweep in decode is spread over steps, so that it adds little to any gap between two tokens.
_STEP_SHARE = 2.0  # Of a step's time that it may take, in multiples of the time budget.
_LEAST_LAYERS = 4  # In a step, since each job has a cost of its own.


class SweepHit(NamedTuple):
    """A place where a sweep saw a large error."""

    tap: DecoderTap
    phase: DecoderPhase
    request_id: str
    kv_head: int


@dataclass(eq=False)
class _LayerProbe:
    """Copies one layer's tensors for a sweep, as a listener to that layer's calls."""

    tap: DecoderTap
    limit: float = 0.0
    segment: Segment | None = None  # Whose last token is wanted, in the step under way.
    kv_heads: slice = field(default_factory=lambda: slice(0))
    query: Tensor | None = None
    copies: "_ProbeCopies | None" = None

    def install(self, context: Context) -> None:
        self.on_inputs = context.guard(self._copy_query)
        self.on_output = context.guard(self._copy_rest)
        self.tap.capture.install(self)

    def wants_call(self) -> bool:
        return self.segment is not None

    def wanted_tokens(self) -> list[slice]:
        placement = None if self.segment is None else self.tap.runner.placement(self.segment)
        if self.segment is None or placement is None:
            return []
        end = placement.offset + self.segment.length
        return [slice(end - 1, end)]

    def _copy_query(self, call: KernelCall) -> Account:
        for token in filter(call.holds, self.wanted_tokens()):
            self.query = call.copy_query(token, self.tap.query_heads(self.kv_heads))
        return "sweep"

    def _copy_rest(self, call: KernelCall) -> Account:
        tap = self.tap
        if self.query is None or self.segment is None or tap.cache is None:
            return "sweep"
        (token,) = self.wanted_tokens()
        slots = tap.runner.scheduled_slots(self.segment, tap.module)
        window = tap.formula.spec.band.window
        history = tap.cache.read(call.storage, slots[-window:] if window else slots, self.kv_heads)
        output = call.copy_output(token, self.tap.query_heads(self.kv_heads))
        self.copies = _ProbeCopies(self, self.kv_heads, self.query, history, output)
        self.query = None
        self.segment = None
        return "sweep"


class _ProbeCopies(NamedTuple):
    probe: _LayerProbe
    kv_heads: slice
    query: Tensor  # [1, H, D]
    history: KV  # The keys that the token may see.
    output: Tensor


def _errors(copies: _ProbeCopies) -> Tensor:
    """Each KV head's largest relative error among its query heads, `[kv_heads]`."""
    tap = copies.probe.tap
    spec = tap.formula.spec
    heads = tap.query_heads(copies.kv_heads)
    assert spec.scale is not None
    query = copies.query.float().view(-1, tap.group, copies.query.shape[-1])
    logits = (query @ copies.history.key.float().permute(1, 2, 0)) * spec.scale
    if spec.softcap:
        logits = spec.softcap * torch.tanh(logits / spec.softcap)
    num_keys = logits.shape[-1]
    if spec.alibi_slopes is not None:
        logits += spec.alibi_slopes[heads].view(-1, tap.group, 1) * torch.arange(1 - num_keys, 1)
    if spec.sinks is not None:
        logits = torch.cat([logits, spec.sinks[heads].view(-1, tap.group, 1).float()], dim=-1)
    expected = logits.softmax(dim=-1)[..., :num_keys] @ copies.history.value.float().transpose(0, 1)
    error = (copies.output.view(expected.shape) - expected).norm(dim=-1)
    return (error / expected.norm(dim=-1)).nan_to_num(torch.inf, torch.inf).amax(dim=1)


@dataclass(kw_only=True)
class _SweepJob(CheckerJob):
    phase: DecoderPhase
    request_id: str
    copies: Sequence[_ProbeCopies]
    hits: collections.deque[SweepHit]

    @property
    def account(self) -> Account:
        return "sweep"

    @property
    def nbytes(self) -> int:
        return sum(x.history.key.nbytes + x.history.value.nbytes for x in self.copies)

    def run(self) -> Iterator[JobResult]:
        for copies in self.copies:
            probe = copies.probe
            error, head = _errors(copies).max(dim=0)
            if min(float(error), _RAISE) > probe.limit:
                probe.limit *= _RAISE
                kv_head = copies.kv_heads.start + int(head)
                self.hits.append(SweepHit(probe.tap, self.phase, self.request_id, kv_head))
        return iter(())


class Sweep:
    """Sweeps one request's last token through the layers, as often as the budget allows."""

    def __init__(self, taps: Sequence[DecoderTap], context: Context) -> None:
        self.hits: collections.deque[SweepHit] = collections.deque(maxlen=2 * len(taps))
        self._context = context
        self._probes = [_LayerProbe(tap) for tap in taps if type(tap) is DecoderTap and tap.cache]
        self._turn = 0
        self._segment: Segment | None = None  # The latest of the sweep under way.
        self._waiting: list[_LayerProbe] = []  # That sweep's layers that are left for later steps.
        self._aimed: list[_LayerProbe] = []  # In the step under way.
        self._num_swept = 0  # Layers, since the start.
        self._has_rested = False
        self._step_began = 0.0
        self._step_seconds = collections.deque([0.0], maxlen=2)
        self._visits: weakref.WeakKeyDictionary[RequestState, int] = weakref.WeakKeyDictionary()
        self._random = random.Random(0)
        for probe in self._probes:
            probe.install(context)

    def begin_step(self, segments: Sequence[Segment], is_busy: bool) -> Account | None:
        """Aim at this step's layers. A step that `is_busy` already copies for other checks."""
        self._step_began = time.perf_counter()
        budget = self._context.budget
        if not self._probes or budget.unlimited or not (self._waiting or budget.allows("sweep")):
            return None
        segment = self._continued(segments) or self._choose(segments)
        if segment is None:
            return None
        if not self._waiting:
            self._begin_sweep(segment)
        self._segment = segment
        count = self._layers_for(segment, is_busy)
        self._aimed = self._waiting[:count]
        del self._waiting[:count]
        self._num_swept += len(self._aimed)
        heads = self._fitting_heads(segment) // len(self._probes)
        for probe in self._aimed:
            turn = self._random.getrandbits(16)
            probe.kv_heads = turn_of(probe.tap.module.num_kv_heads, heads, turn)
            probe.segment = segment
        return "sweep"

    def _begin_sweep(self, segment: Segment) -> None:
        if self._turn % _SWEEPS_PER_RESET == 0:
            for probe in self._probes:
                probe.limit = _LIMITS[probe.tap.formula.dtype]
        self._turn += 1
        self._visits[segment.request] = self._visits.get(segment.request, 0) + 1
        layers = turn_of(len(self._probes), self._fitting_heads(segment), self._turn)
        self._waiting = self._probes[layers]

    def _fitting_heads(self, segment: Segment) -> int:
        """How many KV heads, of all layers together, one sweep may copy."""
        return _SWEEP_BYTES // (segment.end * self._probes[0].tap.bytes_per_kv_head)

    def _layers_for(self, segment: Segment, is_busy: bool) -> int:
        """How many layers to sweep in this step. A prompt is gone in the next, and gets all."""
        budget = self._context.budget
        seconds = _STEP_SHARE * budget.total * min(self._step_seconds)
        count = int(seconds * self._num_swept / max(budget.spent["sweep"], 1e-6))
        if segment.phase == "prefill" or count >= len(self._probes):
            return len(self._probes)
        self._has_rested = is_busy and not self._has_rested  # Never twice, or it could starve.
        return 0 if self._has_rested else max(_LEAST_LAYERS, count)

    def _continued(self, segments: Sequence[Segment]) -> Segment | None:
        """The segment of the request whose sweep is under way, if it can go on."""
        if not self._waiting or self._segment is None:
            return None
        request = self._segment.request
        return next((x for x in segments if x.request is request and _is_plain(x)), None)

    def _choose(self, segments: Sequence[Segment]) -> Segment | None:
        """Choose the least-swept request, since a fault may show in few of them."""
        plain = filter(_is_plain, segments)
        phase = _PHASES[self._turn % len(_PHASES)]

        def order(segment: Segment) -> tuple[bool, int, float]:
            visits = self._visits.get(segment.request, 0)
            return segment.phase != phase, visits, self._random.random()

        return min(plain, key=order, default=None)

    def end_step(self) -> Account | None:
        self._step_seconds.append(time.perf_counter() - self._step_began)
        segment = self._segment
        if segment is None or not self._aimed:
            return None
        copies = [probe.copies for probe in self._aimed if probe.copies is not None]
        for probe in self._aimed:
            probe.segment = probe.query = probe.copies = None
        self._aimed = []
        if not self._waiting:
            self._segment = None
        job = _SweepJob(
            phase=segment.phase, request_id=segment.request.id, copies=copies, hits=self.hits
        )
        self._context.checker.submit(job)
        return "sweep"


def _is_plain(segment: Segment) -> bool:
    """Whether the segment's last token has a known position, and cannot be an image's."""
    request = segment.request
    may_look_ahead = bool(request.placeholders) and segment.end < request.prompt_length
    return segment.overshoot is None and not may_look_ahead
