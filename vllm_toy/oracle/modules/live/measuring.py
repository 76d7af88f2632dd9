"""One pass of the reference along a route: each token's error at each station, and its noise."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.live.sampled import Followed, Follower, Route, Station
from vllm_toy.reference import routing
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import EXACT, Noise, Roundings, Silence
from vllm_toy.reference.routing import Choice, Role, Routing
from vllm_toy.reference.run import Observer, Run

_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Measured:
    """Tensors are `[tokens, stations]`, relative to the reference's row. NaN is not judged."""

    followed: Followed
    error: Tensor  # Infinite where the device's row is not finite.
    gain: Tensor  # The error's share along the reference's row.
    noise: Tensor | None  # None if only the exact run was made.
    is_tied: Tensor  # Within rounding, a router could have chosen otherwise.
    unexplained: Tensor  # What is left of the error, given those other routings.

    @property
    def stations(self) -> list[Station]:
        return self.followed.stations


def run_along(reference: ReferenceModel, route: Route, noise: Noise, observer: Observer) -> Run:
    """The tokens stand in one sequence, which is no harm: only attention would mix them."""
    token_ids = route.sample.tensors[keys.TOKEN_IDS][None]
    inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    if "position_ids" in inspect.signature(reference.model.forward).parameters:
        inputs["position_ids"] = route.sample.tensors[keys.POSITIONS][None]
    return Run(inputs, torch.arange(len(route.sample)), noise, observer)


def measure(
    reference: ReferenceModel, route: Route, noisy: Sequence[Roundings] = (), num_rerouted: int = 1
) -> Measured:
    """`noisy` has an entry for each disturbed run. Only after those can runs be rerouted."""
    num_tokens = len(route.sample)
    shared: dict[object, Choice] = {}
    is_routed = bool(noisy) and route.parts.has_router

    def routed(role: Role) -> Routing | None:
        return Routing(shared, role, num_tokens) if is_routed else None

    exact = Noise(EXACT, routing=routed(Role.EXACT)) if is_routed else Silence()
    first = Follower(route, exact)
    runs = [run_along(reference, route, exact, first)]
    noises = [Noise(roundings, seed, routed(Role.NOISY)) for seed, roundings in enumerate(noisy)]
    reroutings = routing.reroutings(shared, num_rerouted if is_routed else 0, num_tokens)
    others = []
    for noise in [*noises, *(Noise(EXACT, routing=x) for x in reroutings)]:
        follower = Follower(route, noise, first)
        others.append(follower.followed)
        runs.append(run_along(reference, route, noise, follower))
    reference.weights.columns = route.columns.unique()
    reference.run(runs)
    return _compared(first.followed, others, len(noisy), num_tokens)


def _compared(
    exact: Followed, others: Sequence[Followed], num_noisy: int, num_tokens: int
) -> Measured:
    """`others` are the noisy runs, and then the rerouted ones."""
    noisy = others[:num_noisy]
    stations = exact.stations
    size = torch.empty(len(stations), num_tokens)
    error = torch.empty_like(size)
    along = torch.empty_like(size)
    for index, station in enumerate(stations):
        difference = station.got - station.expected
        vector_norm(station.expected, dim=1, out=size[index])
        vector_norm(difference, dim=1, out=error[index])
        torch.linalg.vecdot(difference, station.expected, out=along[index])
    size = size.where(size.isfinite(), math.nan).clamp(min=math.sqrt(_TINY))
    error = error.nan_to_num(math.inf, math.inf) / size
    noise = (_spread(stations, noisy) / size).T if noisy and stations else None
    rivals = _rivals(stations, num_tokens)
    left = error.clone()
    for index in rivals.any(dim=1).nonzero().flatten().tolist():
        station = stations[index]
        values = torch.stack([run.stations[index].expected for run in others])
        nearest = (values - station.got).norm(dim=2).nan_to_num(math.inf, math.inf).amin(dim=0)
        reach = (values - station.expected).norm(dim=2).nan_to_num(0.0, 0.0).amax(dim=0)
        relative = (nearest / size[index], reach / size[index])
        found = routing.unexplained(error[index], *relative, rivals[index] == 1)
        left[index] = found.where(rivals[index] > 0, error[index])
    return Measured(exact, error.T, (along / size.square()).T, noise, rivals.T > 0, left.T)


def _spread(stations: Sequence[Station], noisy: Sequence[Followed]) -> Tensor:
    """`[stations, tokens]`"""
    deviations = []
    for run in noisy:
        pairs = zip(run.stations, stations, strict=True)
        deviations.append(torch.stack([(a.expected - b.expected).norm(dim=1) for a, b in pairs]))
    return torch.stack(deviations).square().mean(dim=0).sqrt().nan_to_num(0.0, 0.0)


def _rivals(stations: Sequence[Station], num_tokens: int) -> Tensor:
    """`[stations, tokens]`. A tie counts until the reference goes on from the device's tensor."""
    rivals = torch.zeros(len(stations), num_tokens, dtype=torch.long)
    carried = torch.zeros(num_tokens, dtype=torch.long)
    for index, station in enumerate(stations):
        if station.choices:
            carried = carried + routing.rivals_of(station.choices, torch.arange(num_tokens))
        rivals[index] = carried
        if station.is_followed:
            carried = torch.zeros_like(carried)
    return rivals
