"""Runs the reference on a batch, exactly and with noise, and compares it with the device.

At each point that both share, the reference's tensor is noted and then overwritten with the
device's. So every part starts from what the device's part got, and no error builds up.

A batch without history has no keys to attend to. The reference then computes only Q, K and V,
and takes attention's result from the device. Those points alone are enough to follow a token
through a compiled model.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.modules.activations import Activations, Observed
from vllm_toy.oracle.modules.attribution import Attribution, Charge
from vllm_toy.oracle.modules.batch import WHOLE_ROWS, Batch, RowView
from vllm_toy.reference import routing
from vllm_toy.reference.layout import AttentionTensor, PartId, Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import EXACT, Noise, Roundings, Silence
from vllm_toy.reference.routing import Choice, Role, Routing
from vllm_toy.reference.run import Attended, Attending, Finished, Observer, Run

NOISY_RUNS = 3


@dataclass(eq=False)
class Comparison:
    """The reference and the device at one point. Tensors are `[rows, width]`, in float32."""

    point: Point
    operand: AttentionTensor | None  # Q, K or V, inside the attention whose input `point` is.
    parts: tuple[PartId, ...]  # Those that ran since the last comparison.
    charges: Sequence[Charge]
    expected: Tensor
    observed: Observed
    positions: Tensor  # [rows]: their places in the batch
    is_decode: Tensor  # [rows]
    choices: Sequence[Choice]  # Of the routers, since the reference last took the device's tensor.
    mixes_rows: bool  # Attention has carried one row's routing to other rows.
    is_forced: bool  # The reference goes on from the device's tensor.
    view: RowView = WHOLE_ROWS
    size: Tensor = field(init=False)  # [rows]: the norms of `expected`
    deviations: list[Tensor] = field(default_factory=list)  # [rows] for each noisy run
    noisy_gains: list[Tensor] = field(default_factory=list)
    detours: list[Tensor] = field(default_factory=list)  # As `deviations`, for rerouted runs.
    nearest: dict[int, Tensor] = field(default_factory=dict)  # By rank: [rows], to any other run.

    def __post_init__(self) -> None:
        self.size = vector_norm(self.expected, dim=1)

    @property
    def got(self) -> Tensor:
        """The first rank's tensor."""
        return self.observed.first

    def note(self, role: Role, rows: Tensor) -> None:
        """Note how far a noisy or rerouted run's `rows` are from the exact run's."""
        values = self.view.values(rows)
        difference = values - self.expected
        if role == Role.NOISY:
            self.deviations.append(vector_norm(difference, dim=1))
            self.noisy_gains.append(self.view.gains(difference, self.expected, self.size))
        else:
            self.detours.append(vector_norm(difference, dim=1))
        for rank, got in self.observed.by_rank.items() if self.choices else ():
            distance = vector_norm(got - values, dim=1)
            self.nearest[rank] = distance.fmin(self.nearest.get(rank, distance))


def by_point(comparisons: Sequence[Comparison]) -> Iterator[list[int]]:
    """Yield the places of the comparisons at each point. Q, K and V share one."""

    def point_of(place: int) -> tuple[Point, bool]:
        return comparisons[place].point, comparisons[place].operand is None

    for _, places in itertools.groupby(range(len(comparisons)), point_of):
        yield list(places)


# The reference's rows at one place: at a module's edge under None, or a kernel's operands.
_Values = Mapping[AttentionTensor | None, Tensor]
_Place = tuple[Point, bool]  # And whether it is the kernel inside the part that starts there.


@dataclass
class _Stop:
    """What the exact run found at one place. It is kept until the other runs have passed."""

    comparisons: Sequence[Comparison]
    forced: Tensor | None  # What every run goes on from.
    num_passed: int = 0


@dataclass(eq=False)
class Replay:
    """One exact run of the reference, and the noisy and rerouted runs that follow it."""

    reference: ReferenceModel
    batch: Batch
    activations: Activations
    noisy: Sequence[Roundings] = ()  # One for each noisy run.
    num_rerouted: int = 1  # Runs that decide a router's ties otherwise. They need noisy ones.
    unshared: Collection[Point] = ()  # The engine's tensor at these points means something else.
    skipped: frozenset[str] = frozenset()  # Layers that pass their input on.
    last: Point | None = None  # The runs end there.
    # It sees each of the exact run's tensors first, and may change it in place.
    before: Callable[[Point, Tensor], None] | None = None
    # It gets each comparison once all runs have passed. Without it, they are all kept.
    on_comparison: Callable[[Comparison], None] | None = None

    def __post_init__(self) -> None:
        self.comparisons: list[Comparison] = []
        self.attribution = Attribution(self.reference, self.batch.token_ids)
        self.uncomputed: set[PartId] = set()  # Parts with state that ran without their history.
        # By a part's path, its sinks, `[H]`, for whoever judges the kernel that the replay skipped.
        self.sinks: dict[str, Tensor] = {}
        self._is_routed = self.reference.modules.has_router
        self._num_rerouted = self.num_rerouted if self._is_routed and self.noisy else 0
        self._stops: dict[_Place, _Stop] = {}
        self._choices: list[Choice] = []
        self._is_supplied = False  # The device gave the attention of the part that runs.

    def run(self) -> "Replay":
        self.reference.run(self.runs())
        return self

    def runs(self) -> list[Run]:
        """Return the forward passes to make, in the order in which each layer must see them."""
        shared: dict[object, Choice] = {}

        def routed(role: Role) -> Routing | None:
            return Routing(shared, role) if self._is_routed else None

        exact = Noise(EXACT, routing=routed(Role.EXACT)) if self._is_routed else Silence()
        noises = [(Role.EXACT, exact)]
        for seed, roundings in enumerate(self.noisy, start=1000 * self.batch.number):
            noises.append((Role.NOISY, Noise(roundings, seed, routed(Role.NOISY))))
        for rerouting in routing.reroutings(shared, self._num_rerouted):
            noises.append((Role.RANDOM, Noise(EXACT, routing=rerouting)))
        inputs = self.batch.inputs
        positions = self.batch.outputs.positions
        return [
            Run(inputs, positions, noise, _Follower(self, role, noise), self.skipped)
            for role, noise in noises
        ]

    def pass_by(self, role: Role, noise: Noise, place: _Place, values: _Values) -> Tensor | None:
        """Take one run past `place`, and return the tensor that it must go on from, if any."""
        if role == Role.EXACT:
            self._choices += noise.choices
            noise.choices = []
            point, is_kernel = place
            stop = self._at_kernel(point, values) if is_kernel else self._at(point, values[None])
        else:
            stop = self._stops.pop(place, None)
        if stop is None:
            return None
        for comparison in stop.comparisons if role != Role.EXACT else ():
            comparison.note(role, values[comparison.operand].flatten(1))
        stop.num_passed += 1
        if stop.num_passed <= len(self.noisy) + self._num_rerouted:
            self._stops[place] = stop
        else:
            for comparison in stop.comparisons:
                (self.on_comparison or self.comparisons.append)(comparison)
        return stop.forced

    def _at(self, point: Point, rows: Tensor) -> _Stop | None:
        self.attribution.reach(point)
        if point == self.reference.output_point:
            return self._at_output(point, rows)
        part = self.reference.modules.parts.get(point.module)
        if part is not None and not point.is_output:
            self._is_supplied = False
        elif part and part.has_state and not (self.batch.has_history or self._is_supplied):
            return self._after_uncomputed(point, part.id, rows)
        observed = None if point in self.unshared else self.activations.observed(point, rows)
        if observed is None:
            return None
        comparisons = self._compared(point, {None: (rows.clone(), observed)}, is_forced=True)
        self._choices = []
        return _Stop(comparisons, observed.first)

    def _at_output(self, point: Point, result: Tensor) -> _Stop | None:
        outputs = self.batch.outputs
        is_judged = self.activations.judged_outputs(outputs.positions)
        paired = outputs.beside(result, self.reference.formats)
        if paired is None:
            return None
        view, got = paired
        pair = view.values(result), Observed({0: got}, is_judged)
        return _Stop(self._compared(point, {None: pair}, is_forced=False, view=view), None)

    def _at_kernel(self, point: Point, values: _Values) -> _Stop | None:
        operands = {operand: x for operand, x in values.items() if operand is not None}
        held = self.activations.of_kernel(operands)
        if held is None:
            return None
        self._is_supplied = True
        self.attribution.ran(self.reference.modules.parts[point.module].id)
        is_judged = torch.ones_like(self.batch.is_decode)
        pairs: dict[AttentionTensor | None, tuple[Tensor, Observed]] = {
            operand: (x.flatten(1), Observed({0: held[operand].flatten(1)}, is_judged))
            for operand, x in operands.items()
            if operand in held
        }
        return _Stop(self._compared(point, pairs, is_forced=False), held[AttentionTensor.ATTENDED])

    def _after_uncomputed(self, point: Point, part: PartId, rows: Tensor) -> _Stop:
        """Replace the result of a part that lacked its history by NaN, which is never judged.

        That lasts until the device's tensor replaces the stream, usually at the next norm.
        """
        self.uncomputed.add(part)
        unknown = torch.full_like(rows, math.nan)
        forced = unknown if point in self.unshared else self.activations.in_place_of(point, unknown)
        if forced is not unknown:
            self.attribution.forget()
        return _Stop((), forced)

    def _compared(
        self,
        point: Point,
        pairs: Mapping[AttentionTensor | None, tuple[Tensor, Observed]],
        is_forced: bool,
        view: RowView = WHOLE_ROWS,
    ) -> list[Comparison]:
        batch = self.batch
        parts, charges = self.attribution.settle(point)
        is_output = point == self.reference.output_point
        spans_layers = is_output or len({choice.place for choice in self._choices}) > 1
        has_tokens = self.reference.modules.has_tokens(point.module)
        comparisons = []
        for operand, (expected, observed) in pairs.items():
            positions = batch.outputs.positions if is_output else torch.arange(len(expected))
            is_decode = batch.is_decode[positions.clamp(max=len(batch.is_decode) - 1)]
            comparison = Comparison(
                point=point,
                operand=operand,
                parts=parts,
                charges=charges,
                expected=expected,
                observed=observed,
                positions=positions,
                is_decode=is_decode & has_tokens,
                choices=tuple(self._choices),
                mixes_rows=spans_layers and batch.has_history,
                is_forced=is_forced,
                view=view,
            )
            comparisons.append(comparison)
        return comparisons


class _Follower(Observer):
    """Leads one run through the stops of its replay."""

    def __init__(self, replay: Replay, role: Role, noise: Noise) -> None:
        self._replay = replay
        self._role = role
        self._noise = noise
        self._entered: Point | None = None  # The input of the part that runs, until it attends.

    def visit(self, point: Point, x: Tensor) -> None:
        replay = self._replay
        if self._role == Role.EXACT and replay.before is not None:
            replay.before(point, x)
        if self._noise.routing is not None:
            self._noise.routing.passed(point, x.shape[:-1].numel())
        is_part = point.module in replay.reference.modules.parts
        self._entered = point if is_part and not point.is_output else None
        forced = replay.pass_by(self._role, self._noise, (point, False), {None: x.flatten(0, -2)})
        if point == replay.last:
            raise Finished
        if forced is not None:
            x.copy_(forced.view(x.shape))  # In place, it also reaches a residual that is `x`.

    def padded(self, is_real: Tensor | None) -> None:
        if self._role == Role.EXACT:
            self._replay.activations.padded(is_real)

    def supplied(self, call: Attending) -> Tensor | None:
        point, self._entered = self._entered, None
        if point is None or self._replay.batch.has_history:
            return None
        if isinstance(sinks := call.options.get("s_aux"), Tensor):
            self._replay.sinks[point.module] = sinks.detach().cpu()
        attended = self._replay.pass_by(self._role, self._noise, (point, True), _operands(call))
        return None if attended is None else attended[None].clone()


def scale_of(call: Attending | Attended) -> float:
    scale = call.options.get("scaling")
    return float(scale) if isinstance(scale, int | float) else call.query.shape[-1] ** -0.5


def _operands(call: Attending) -> _Values:
    """Return Q, K and V as `[n, heads, D]`. Q carries the scale, as it does in some models."""
    operands = {
        AttentionTensor.QUERY: call.query * scale_of(call),
        AttentionTensor.KEY: call.key,
        AttentionTensor.VALUE: call.value,
    }
    return {operand: x[0].transpose(0, 1) for operand, x in operands.items()}
