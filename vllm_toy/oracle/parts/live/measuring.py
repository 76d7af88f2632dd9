"""One pass of the reference along a route: each token's error at each station, and its noise."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.parts.live import sample as keys
from vllm_toy.oracle.parts.live.route import Followed, Follower, Route, Station
from vllm_toy.oracle.parts.noise import EXACT, Noise, Roundings, Silence
from vllm_toy.oracle.parts.reference import Reference
from vllm_toy.oracle.parts.routing import Ties
from vllm_toy.oracle.parts.run import Observer, Run

_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Measured:
    """Tensors are `[tokens, stations]`, relative to the reference's row. NaN is not judged."""

    followed: Followed
    error: Tensor  # Infinite where the device's row is not finite.
    gain: Tensor  # The error's share along the reference's row.
    noise: Tensor | None  # None if only the exact run was made.
    is_tied: Tensor  # Within rounding, a router could have chosen otherwise.

    @property
    def stations(self) -> list[Station]:
        return self.followed.stations


def run_along(reference: Reference, route: Route, noise: Noise, observer: Observer) -> Run:
    """The tokens stand in one sequence, which is no harm: only attention would mix them."""
    token_ids = route.sample.tensors[keys.TOKEN_IDS][None]
    inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    if "position_ids" in inspect.signature(reference.model.forward).parameters:
        inputs["position_ids"] = route.sample.tensors[keys.POSITIONS][None]
    return Run(inputs, torch.arange(len(route.sample)), noise, observer)


def measure(reference: Reference, route: Route, noisy: Sequence[Roundings] = ()) -> Measured:
    """`noisy` has an entry for each disturbed run."""
    exact = Noise(EXACT) if noisy and route.parts.has_router else Silence()
    first = Follower(route, exact)
    runs = [run_along(reference, route, exact, first)]
    others = []
    for seed, roundings in enumerate(noisy):
        noise = Noise(roundings, seed)
        others.append(Follower(route, noise, first))
        runs.append(run_along(reference, route, noise, others[-1]))
    reference.weights.columns = route.columns.unique()
    reference.run(runs)
    return _compared(first.followed, [other.followed for other in others], len(route.sample))


def _compared(exact: Followed, noisy: Sequence[Followed], num_tokens: int) -> Measured:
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
    is_tied = _ties(stations, noisy, num_tokens)
    return Measured(exact, error.T, (along / size.square()).T, noise, is_tied.T)


def _spread(stations: Sequence[Station], noisy: Sequence[Followed]) -> Tensor:
    """`[stations, tokens]`"""
    deviations = []
    for run in noisy:
        pairs = zip(run.stations, stations, strict=True)
        deviations.append(torch.stack([(a.expected - b.expected).norm(dim=1) for a, b in pairs]))
    return torch.stack(deviations).square().mean(dim=0).sqrt().nan_to_num(0.0, 0.0)


def _ties(stations: Sequence[Station], noisy: Sequence[Followed], num_tokens: int) -> Tensor:
    """`[stations, tokens]`. A tie counts until the reference goes on from the device's tensor."""
    is_tied = torch.zeros(len(stations), num_tokens, dtype=torch.bool)
    carried = torch.zeros(num_tokens, dtype=torch.bool)
    for index, station in enumerate(stations if noisy else ()):
        if station.choices:
            ties = Ties()
            ties.note_exact(station.point, station.choices)
            for run in noisy:
                ties.note_noisy(station.point, run.stations[index].choices, run is noisy[-1])
            carried = carried | ties.of_rows(torch.arange(num_tokens))
        is_tied[index] = carried
        if station.is_followed:
            carried = torch.zeros_like(carried)
    return is_tied
