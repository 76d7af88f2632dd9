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

from vllm_toy.oracle.modules.attribution import Naming, Share, is_in_decoder
from vllm_toy.oracle.modules.batch import Guide, Observed, Subject, at_ids, centred
from vllm_toy.oracle.modules.row_errors import Rows
from vllm_toy.reference import routing
from vllm_toy.reference.layout import AT_LOGITS, Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import EXACT, Noise, Roundings, least_noise
from vllm_toy.reference.routing import Choice, Role, Routing
from vllm_toy.reference.run import Finished, Observer, Run

NOISY_RUNS = 3
# The device lists the tokens that its own errors favour, so noise alone shrinks the logits' gain,
# by up to this multiple of its square.
_SHRINKAGE = 2.0


@dataclass(eq=False)
class Meeting:
    """The reference and the device at one point. Tensors are `[rows, width]`, in float32."""

    point: Point
    shares: list[Share]
    expected: Tensor
    observed: Observed
    positions: Tensor  # [rows]
    is_decode: Tensor  # [rows]
    choices: list[Choice]  # Of the routers that ran since the last meeting.
    has_float8: bool
    token_ids: Tensor | None = None  # Of the columns, at the logits.
    deviations: list[Tensor] = field(default_factory=list)  # [rows] for each noisy run.
    noisy_gains: list[Tensor] = field(default_factory=list)
    detours: list[Tensor] = field(default_factory=list)  # As `deviations`, for rerouted runs.
    nearest: dict[int, Tensor] = field(default_factory=dict)  # By rank: [rows], to any other run.

    def values(self, x: Tensor) -> Tensor:
        """What another run has in the place of `expected`."""
        rows = x.flatten(0, -2)
        return rows if self.token_ids is None else at_ids(rows, self.token_ids)

    def note_noisy(self, x: Tensor) -> None:
        values = self.values(x)
        self.deviations.append((values - self.expected).norm(dim=1))
        self.noisy_gains.append(self._gains(values))
        self._note_distance(values)

    def note_rerouted(self, x: Tensor) -> None:
        values = self.values(x)
        self.detours.append((values - self.expected).norm(dim=1))
        self._note_distance(values)

    def _note_distance(self, values: Tensor) -> None:
        for rank, got in self.observed.by_rank.items() if self.choices else ():
            distance = (got - values).norm(dim=1)
            self.nearest[rank] = distance.fmin(self.nearest.get(rank, distance))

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
        # Some roundings are no op's, so the noisy runs lack them.
        noise = torch.maximum(spread, least_noise(rounding, size))
        noisy_gains = torch.stack(self.noisy_gains)
        error = difference.norm(dim=1).nan_to_num(math.inf, math.inf)
        rivals = routing.rivals_of(self.choices, self.positions)
        reach = self._reach(rivals > 0)
        return Rows(
            error=error,
            unexplained=self._unexplained(error, reach, rivals, rank),
            reach=reach,
            noise=noise,
            size=size,
            gain=self._gains(got).nan_to_num(0.0),
            gain_noise=noisy_gains.square().mean(dim=0).sqrt().nan_to_num(0.0),
            gain_floor=self._gain_floor((noise / size).nan_to_num(0.0, 0.0)),
            max_abs_error=difference.abs().amax(dim=1).nan_to_num(math.inf, math.inf),
            is_tied=rivals > 0,
            request=torch.full_like(self.positions, request),
            position=self.positions,
            is_decode=self.is_decode,
            rank=torch.full_like(self.positions, rank),
        )

    def _reach(self, is_tied: Tensor) -> Tensor:
        if not self.choices or not self.detours:
            return torch.zeros(len(is_tied))
        moves = [*self.detours, *(x * is_tied for x in self.deviations)]
        return torch.stack(moves).nan_to_num(0.0, 0.0).amax(dim=0)

    def _unexplained(self, error: Tensor, reach: Tensor, rivals: Tensor, rank: int) -> Tensor:
        if not self.choices:
            return error
        # Over several layers, attention carries one token's routing to the next.
        mixes_rows = self.point == AT_LOGITS or len({x.place for x in self.choices}) > 1
        nearest = self.nearest[rank].where(rivals > 0, error)
        return routing.unexplained(error, nearest, reach, (rivals == 1) & (not mixes_rows))

    def _gain_floor(self, relative_noise: Tensor) -> Tensor:
        if self.has_float8:  # Weights are rounded once for all rows, which can look like a gain.
            return relative_noise
        return _SHRINKAGE * relative_noise.square() * (self.token_ids is not None)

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
    def __init__(self, visit: Callable[[Point, Tensor], None], routed: Routing | None) -> None:
        self._visit = visit
        self._routing = routed

    def visit(self, point: Point, x: Tensor) -> None:
        if self._routing is not None:
            self._routing.passed(point, x.shape[:-1].numel())
        self._visit(point, x)


class Trial:
    """`on_meeting` is called once all runs have passed a point, and nothing is kept after it."""

    def __init__(
        self,
        reference: ReferenceModel,
        subject: Subject,
        guide: Guide,
        on_meeting: Callable[[Meeting], None],
        noisy: Sequence[Roundings] | None = None,
        skipped: frozenset[str] = frozenset(),
        last: Point = AT_LOGITS,
        num_rerouted: int = 1,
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
        self._has_router = routing.has_router(reference.model)
        self._num_rerouted = num_rerouted if self._has_router else 0
        self._choices: list[Choice] = []

    def runs(self) -> list[Run]:
        """The exact one comes first, and must."""
        shared: dict[object, Choice] = {}

        def routed(role: Role) -> Routing | None:
            return Routing(shared, role) if self._has_router else None

        exact = Noise(EXACT, routing=routed(Role.EXACT))
        runs = [self._run(exact, functools.partial(self._visit_exact, exact))]
        for seed, roundings in enumerate(self._noisy):
            noise = Noise(roundings, 1000 * self._subject.number + seed, routed(Role.NOISY))
            runs.append(self._run(noise, functools.partial(self._visit, Meeting.note_noisy)))
        for rerouting in routing.reroutings(shared, self._num_rerouted):
            noise = Noise(EXACT, routing=rerouting)
            runs.append(self._run(noise, functools.partial(self._visit, Meeting.note_rerouted)))
        return runs

    def _run(self, noise: Noise, visit: Callable[[Point, Tensor], None]) -> Run:
        subject = self._subject
        observer = _Follower(visit, noise.routing)
        return Run(subject.inputs, subject.scores.positions, noise, observer, self._skipped)

    def _visit_exact(self, noise: Noise, point: Point, x: Tensor) -> None:
        self._choices += noise.choices
        noise.choices = []
        meeting = self._meet(point, x.flatten(0, -2))
        if meeting is not None:
            self._meetings[point] = meeting
            self._choices = []
        self._go_on(point, x, meeting)

    def _visit(self, note: Callable[[Meeting, Tensor], None], point: Point, x: Tensor) -> None:
        meeting = self._meetings.get(point)
        if meeting is not None:
            note(meeting, x)
            num_runs = len(meeting.deviations) + len(meeting.detours)
            if num_runs == len(self._noisy) + self._num_rerouted:
                self._on_meeting(self._meetings.pop(point))
        self._go_on(point, x, meeting)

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
            masked = self._reference.formats.masked_token_ids
            token_ids, expected, got = centred(subject.scores, expected, masked)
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
            choices=self._choices,
            has_float8=self._reference.roundings.has_float8,
            token_ids=token_ids,
        )


def follow(observed: Observed, x: Tensor) -> None:
    """Write the device's values into `x`. In place, they also reach a residual that is `x`."""
    values = next(iter(observed.by_rank.values()))
    x.copy_(values.view(x.shape))
