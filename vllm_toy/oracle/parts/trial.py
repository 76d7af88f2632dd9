"""Runs the reference on one subject, exactly and with noise, and holds it against the device.

At each point that both share, the reference's tensor is noted and then overwritten with the
device's. So every part starts from what the device's part got, and no error builds up.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_toy.oracle.parts.layout import AT_LOGITS, Point
from vllm_toy.oracle.parts.naming import Naming, Share, is_in_decoder
from vllm_toy.oracle.parts.noise import EXACT, Choice, Noise, Roundings, least_noise
from vllm_toy.oracle.parts.reference import Reference
from vllm_toy.oracle.parts.routing import Ties
from vllm_toy.oracle.parts.rows import Rows
from vllm_toy.oracle.parts.run import Finished, Observer, Run
from vllm_toy.oracle.parts.subject import Guide, Observed, Subject, at_ids, centred

NOISY_RUNS = 3


@dataclass(eq=False)
class Meeting:
    """The reference and the device at one point. Tensors are `[rows, width]`, in float32."""

    point: Point
    shares: list[Share]
    expected: Tensor
    observed: Observed
    positions: Tensor  # [rows]
    is_decode: Tensor  # [rows]
    ties: Ties
    token_ids: Tensor | None = None  # Of the columns, at the logits.
    deviations: list[Tensor] = field(default_factory=list)  # [rows] for each noisy run.
    noisy_gains: list[Tensor] = field(default_factory=list)

    def values(self, x: Tensor) -> Tensor:
        """What another run has in the place of `expected`."""
        rows = x.flatten(0, -2)
        return rows if self.token_ids is None else at_ids(rows, self.token_ids)

    def note_noisy(self, x: Tensor) -> None:
        values = self.values(x)
        self.deviations.append((values - self.expected).norm(dim=1))
        self.noisy_gains.append(self._gains(values))

    def rows(self, request: int, rounding: float, only: Tensor | None = None) -> Rows:
        """Those that are judged, for every rank. `only` is a mask."""
        is_judged = self.observed.is_judged & self.expected.isfinite().all(dim=1)
        if only is not None:
            is_judged = is_judged & only
        by_rank = self.observed.by_rank.items()
        pieces = [self._rows_of(got, request, rank, rounding) for rank, got in by_rank]
        return Rows.joined(pieces if is_judged.all() else [x[is_judged] for x in pieces])

    def _rows_of(self, got: Tensor, request: int, rank: int, rounding: float) -> Rows:
        difference = got - self.expected
        size = self.expected.norm(dim=1)
        spread = torch.stack(self.deviations).square().mean(dim=0).sqrt().nan_to_num(0.0, 0.0)
        noisy_gains = torch.stack(self.noisy_gains[: len(self.deviations)])
        return Rows(
            error=difference.norm(dim=1).nan_to_num(math.inf, math.inf),
            # Some roundings are no op's, so the noisy runs lack them.
            noise=torch.maximum(spread, least_noise(rounding, size)),
            size=size,
            gain=self._gains(got).nan_to_num(0.0),
            gain_noise=noisy_gains.square().mean(dim=0).sqrt().nan_to_num(0.0),
            max_abs_error=difference.abs().amax(dim=1).nan_to_num(math.inf, math.inf),
            is_tied=self.ties.of_rows(self.positions),
            request=torch.full_like(self.positions, request),
            position=self.positions,
            is_decode=self.is_decode,
            rank=torch.full_like(self.positions, rank),
        )

    def _gains(self, got: Tensor) -> Tensor:
        expected = self.expected
        if self.token_ids is not None:
            # The device's last tokens are listed because their errors are positive.
            order = expected[:, :-1].argsort(dim=1, descending=True)
            upper_half = order[:, : max(2, order.shape[1] // 2)]
            expected = expected.gather(1, upper_half)
            expected = expected - expected.mean(dim=1, keepdim=True)
            got = got.gather(1, upper_half)
        return ((got - expected) * expected).sum(dim=1) / expected.square().sum(dim=1)


class _Follower(Observer):
    def __init__(self, visit: Callable[[Point, Tensor], None]) -> None:
        self._visit = visit

    def visit(self, point: Point, x: Tensor) -> None:
        self._visit(point, x)


class Trial:
    """`on_meeting` is called once all runs have passed a point, and nothing is kept after it."""

    def __init__(
        self,
        reference: Reference,
        subject: Subject,
        guide: Guide,
        on_meeting: Callable[[Meeting], None],
        noisy: Sequence[Roundings] | None = None,
        skipped: frozenset[str] = frozenset(),
        last: Point = AT_LOGITS,
    ) -> None:
        self._reference = reference
        self._subject = subject
        self._guide = guide
        self._on_meeting = on_meeting
        self._noisy = noisy or [reference.roundings] * NOISY_RUNS
        self._skipped = skipped
        self._last = last
        self._naming = Naming(reference, subject)
        self._meetings: dict[Point, Meeting] = {}
        self._ties = Ties()

    def runs(self) -> list[Run]:
        """The exact one comes first, and must."""
        exact = Noise(EXACT)
        runs = [self._run(exact, functools.partial(self._visit_exact, exact))]
        for seed, roundings in enumerate(self._noisy):
            noise = Noise(roundings, seed=1000 * self._subject.number + seed)
            runs.append(self._run(noise, functools.partial(self._visit_noisy, noise, seed)))
        return runs

    def _run(self, noise: Noise, visit: Callable[[Point, Tensor], None]) -> Run:
        subject = self._subject
        return Run(subject.inputs, subject.scores.positions, noise, _Follower(visit), self._skipped)

    def _visit_exact(self, noise: Noise, point: Point, x: Tensor) -> None:
        self._ties.note_exact(point, _drain(noise))
        meeting = self._meet(point, x.flatten(0, -2))
        if meeting is not None:
            self._meetings[point] = meeting
            self._ties = Ties()
        self._go_on(point, x, meeting)

    def _visit_noisy(self, noise: Noise, number: int, point: Point, x: Tensor) -> None:
        meeting = self._meetings.get(point)
        choices = _drain(noise)
        if choices:
            self._ties_at(point).note_noisy(point, choices, number == len(self._noisy) - 1)
        if meeting is not None:
            meeting.note_noisy(x)
            if len(meeting.deviations) == len(self._noisy):
                self._on_meeting(self._meetings.pop(point))
        self._go_on(point, x, meeting)

    def _ties_at(self, point: Point) -> Ties:
        """The exact run is ahead, and may have closed those that this point belongs to."""
        candidates = [*(meeting.ties for meeting in self._meetings.values()), self._ties]
        return next(ties for ties in candidates if ties.awaits(point))

    def _go_on(self, point: Point, x: Tensor, meeting: Meeting | None) -> None:
        if point == self._last:
            raise Finished
        if meeting is not None:
            follow(meeting.observed, x)

    def _meet(self, point: Point, expected: Tensor) -> Meeting | None:
        subject = self._subject
        token_ids = None
        if point == AT_LOGITS:
            positions = subject.scores.positions
            token_ids, expected, got = centred(subject.scores, expected)
            observed = Observed({0: got}, self._guide.scored(positions))
        else:
            positions = torch.arange(len(expected))
            found = self._guide.observed(point, expected)
            if found is None:
                self._naming.passed(point)
                return None
            observed = found
        has_tokens = is_in_decoder(self._reference, point.module)
        return Meeting(
            point=point,
            shares=self._naming.met(point),
            expected=expected.clone(),
            observed=observed,
            positions=positions,
            is_decode=(positions >= subject.prompt_length) & has_tokens,
            ties=self._ties,
            token_ids=token_ids,
        )


def follow(observed: Observed, x: Tensor) -> None:
    """Write the device's values into `x`. In place, they also reach a residual that is `x`."""
    values = next(iter(observed.by_rank.values()))
    x.copy_(values.view(x.shape))


def _drain(noise: Noise) -> list[Choice]:
    choices = noise.choices
    noise.choices = []
    return choices
