"""Weights that were never loaded, loaded into the wrong place or scaled, on any rank or on one."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from vllm_toy.oracle.modules.diagnosis.isolated import Change, Isolated
from vllm_toy.oracle.modules.diagnosis.target import Fit, least_squares
from vllm_toy.oracle.wording import numbered
from vllm_toy.reference.layout import PartKind, is_norm, parent_of

_MAX_WEIGHTS = 24  # Each costs several runs. A part with more has a module for each expert.


class _Fault(NamedTuple):
    cause: str
    condition: str
    weights: Mapping[str, Tensor]


class Axes(NamedTuple):
    outputs: int
    inputs: int


def axes_of(module: nn.Module, name: str) -> Axes:
    """Return the axes of the matrix with this name. A `Conv1D` stores it transposed."""
    is_transposed = isinstance(module.get_submodule(parent_of(name)), Conv1D)
    return Axes(-1, -2) if is_transposed else Axes(-2, -1)


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    weights = {name: x for name, x in module.state_dict().items() if x.is_floating_point()}
    return dict(itertools.islice(weights.items(), _MAX_WEIGHTS))


def fits(part: Isolated) -> Iterator[Fit]:
    module = part.module
    weights = weights_of(module)
    faults = itertools.chain(
        _unloaded(module, weights),
        _exchanged(weights),
        _reordered(module, weights, part.failure.spec.world_size),
    )
    for fault in faults:
        yield part.fit(fault.cause, fault.condition, Change(fault.weights))
    for name, weight in weights.items():
        if weight.ndim > 1:
            yield from _scaled(part, name, weight)


def _scaled(part: Isolated, name: str, weight: Tensor) -> Iterator[Fit]:
    def scaled(factor: float) -> Change:
        return Change({name: factor * weight})

    factor = part.best_factor(scaled)
    if factor is not None:
        yield part.fit("gain", f"{name} is {factor:.4g} times the checkpoint's", scaled(factor))


def _unloaded(module: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[_Fault]:
    cause = "weights_not_loaded"
    for name, weight in weights.items():
        yield _Fault(cause, f"{name} is all zeros", {name: torch.zeros(weight.shape)})
        if weight.ndim > 1:
            continue
        yield _Fault(cause, f"{name} is all ones", {name: torch.ones_like(weight)})
        # Some norms multiply by their weight, and others by one plus their weight.
        if name.endswith("weight") and is_norm(module.get_submodule(parent_of(name))):
            yield _Fault("offset", f"1 is added to {name}", {name: weight + 1})
            yield _Fault("offset", f"1 is not added to {name}", {name: weight - 1})


def _bias_of(name: str) -> str:
    return f"{name.removesuffix('weight')}bias"


def _exchanged(weights: Mapping[str, Tensor]) -> Iterator[_Fault]:
    for first, second in itertools.combinations(weights, 2):
        if weights[first].shape != weights[second].shape:
            continue
        swapped = {first: weights[second], second: weights[first]}
        condition = f"{first} and {second} are exchanged"
        yield _Fault("swapped_shards", condition, swapped)
        one = _bias_of(first)
        other = _bias_of(second)
        if one in weights and other in weights:
            biases = {one: weights[other], other: weights[one]}
            yield _Fault("swapped_shards", f"{condition}, with their biases", swapped | biases)


class _Order(NamedTuple):
    words: str  # With a place for the name of the axis.
    sources: Tensor  # Where each row or column comes from.


def _orders(length: int, world_size: int) -> Iterator[_Order]:
    places = torch.arange(length)
    if length % 2 == 0:
        yield _Order("the two halves of {} are exchanged", places.roll(length // 2))
    if world_size == 1 or length % world_size:
        return
    shards = places.view(world_size, -1)
    yield _Order("every rank holds the first rank's shard of {}", shards[0].repeat(world_size))
    for rank in range(world_size - 1 if world_size > 2 else 0):
        order = list(range(world_size))
        order[rank : rank + 2] = rank + 1, rank
        words = f"ranks {rank} and {rank + 1} hold each other's shard of {{}}"
        yield _Order(words, shards[order].flatten())


def _fused_orders(num_outputs: int, num_inputs: int) -> Iterator[_Order]:
    """Yield the wrong orders of one matrix that holds Q, K and V."""
    width = (num_outputs - num_inputs) // 2
    if not 0 < width <= num_inputs or (num_outputs - num_inputs) % 2:
        return
    query, key, value = torch.arange(num_outputs).split([num_inputs, width, width])
    yield _Order("K and V are exchanged in {}", torch.cat([query, value, key]))
    if width == num_inputs:
        yield _Order("Q and K are exchanged in {}", torch.cat([key, query, value]))


def _reordered(
    module: nn.Module, weights: Mapping[str, Tensor], world_size: int
) -> Iterator[_Fault]:
    def fault(name: str, axis: int, order: _Order, what: str) -> _Fault:
        weight = weights[name].index_select(axis, order.sources)
        return _Fault("swapped_shards", order.words.format(what), {name: weight})

    for name, weight in weights.items():
        if weight.ndim == 1:
            yield from (fault(name, 0, x, name) for x in _orders(len(weight), world_size))
        if weight.ndim not in (2, 3):
            continue
        axes = axes_of(module, name)
        num_outputs = weight.shape[axes.outputs]
        num_inputs = weight.shape[axes.inputs]
        for order in _orders(num_inputs, world_size):
            yield fault(name, axes.inputs, order, f"the inputs of {name}")
        orders = list(_orders(num_outputs, world_size))
        if "qkv" in name or "c_attn" in name:
            orders += _fused_orders(num_outputs, num_inputs)
        for order in orders:
            alone = fault(name, axes.outputs, order, f"the outputs of {name}")
            yield alone
            bias = _bias_of(name)
            if bias in weights:
                both = {**alone.weights, bias: weights[bias][order.sources]}
                yield _Fault(alone.cause, f"{alone.condition}, with its bias", both)


_SIGNIFICANT = 6.0  # In standard errors.
_MINOR = 0.2  # Of the largest rank's deviation. Shares are not quite independent.


@dataclass(frozen=True)
class RankShares:
    """Each tensor-parallel rank's share of the last projection, before the all-reduce."""

    part: Isolated
    by_rank: list[Tensor]  # Each [n, width].

    @classmethod
    def of(cls, part: Isolated) -> "RankShares | None":
        world_size = part.failure.spec.world_size
        if world_size == 1:
            return None
        held = part.module.state_dict()
        axes = {name: axes_of(part.module, name).inputs for name in _last_projections(part)}
        if not axes or any(held[name].shape[axis] % world_size for name, axis in axes.items()):
            return None

        def without(rank: int) -> Tensor:
            weights = {name: held[name].clone() for name in axes}
            for name, axis in axes.items():
                weights[name].chunk(world_size, axis)[rank].zero_()
            return part.run(Change(weights))

        return cls(part, [part.target.expected - without(rank) for rank in range(world_size)])

    def ranks(self) -> tuple[int, ...]:
        """Return the ranks whose share is not in the result exactly once, unless all are."""
        shares = torch.stack(self.by_rank, dim=2)
        by_row = least_squares(shares, self.part.target.error)  # [n, ranks]
        left = self.part.target.error - (shares * by_row[:, None]).sum(dim=2)
        chance = left.square().mean(dim=1, keepdim=True).sqrt() / shares.norm(dim=1)
        deviation = (by_row / chance).nan_to_num(0.0).mean(dim=0).abs() * len(by_row) ** 0.5
        is_off = (deviation > _SIGNIFICANT) & (deviation > _MINOR * deviation.max())
        return () if is_off.all() else tuple(is_off.nonzero().flatten().tolist())

    def fits(self) -> Iterator[Fit]:
        target = self.part.target
        ranks = self.ranks()
        if not ranks:
            return
        share = torch.stack([self.by_rank[rank] for rank in ranks]).sum(dim=0)
        change = target.factor(share, target.error)
        predicted = target.expected + change * share
        if abs(1 + change) < 0.01:
            fit = target.fit(
                "zeros", f"the share of {numbered('rank', ranks)} is missing", predicted
            )
        else:
            condition = (
                f"the share of {numbered('rank', ranks)} is {1 + change:.4g} times the right one"
            )
            fit = target.fit("gain", condition, predicted)
        yield fit._replace(ranks=ranks)


def _last_projections(part: Isolated) -> list[str]:
    """The names of the weights that tensor parallelism splits by their inputs."""
    if part.failure.spec.kind == PartKind.EXPERTS:
        weights = part.module.named_parameters()
        return [name for name, x in weights if "down_proj" in name and x.ndim > 1]
    paths = {x: path for path, x in part.module.named_modules() if path}
    called: list[nn.Module] = []
    with contextlib.ExitStack() as hooks:
        for child in paths:
            if isinstance(child, nn.Linear | Conv1D):
                hooks.enter_context(child.register_forward_pre_hook(lambda x, _: called.append(x)))
        part.run()
    return [f"{paths[called[-1]]}.weight"] if len(called) > 1 else []
