"""Weights that were never loaded, loaded into the wrong place or scaled, on any rank or on one."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from vllm_toy.oracle.modules.diagnosis.isolated import (
    Change,
    Isolated,
    Weight,
    changed,
    weight_named,
)
from vllm_toy.oracle.modules.diagnosis.target import Fit, least_squares
from vllm_toy.oracle.wording import numbered
from vllm_toy.reference.layout import PartKind, is_norm, parent_of

_MAX_WEIGHTS = 24  # Each costs several runs. A part with more has a module for each expert.
# A fault is tried on a copy. A stack of experts that is held whole may be too large for that.
_MAX_STACK_BYTES = 2**30


class _Fault(NamedTuple):
    cause: str
    condition: str
    weights: Mapping[str, Weight]


class Axes(NamedTuple):
    outputs: int
    inputs: int


def axes_of(module: nn.Module, name: str) -> Axes:
    """Return the axes of the matrix with this name. A `Conv1D` stores it transposed."""
    is_transposed = isinstance(module.get_submodule(parent_of(name)), Conv1D)
    return Axes(-1, -2) if is_transposed else Axes(-2, -1)


def _all_weights(module: nn.Module) -> dict[str, Weight]:
    names = (name for name, x in module.state_dict().items() if x.is_floating_point())
    return {name: weight_named(module, name) for name in names}


def too_large(module: nn.Module) -> list[str]:
    """Return the names of the weights in which no fault is tried, for lack of memory."""
    held = {name: x for name, x in _all_weights(module).items() if isinstance(x, Tensor)}
    return [name for name, x in held.items() if x.ndim == 3 and x.nbytes > _MAX_STACK_BYTES]


def weights_of(module: nn.Module) -> dict[str, Weight]:
    left_out = too_large(module)
    weights = ((name, x) for name, x in _all_weights(module).items() if name not in left_out)
    return dict(itertools.islice(weights, _MAX_WEIGHTS))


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


def _scaled(part: Isolated, name: str, weight: Weight) -> Iterator[Fit]:
    def scaled(factor: float) -> Change:
        return Change({name: changed(weight, lambda x: factor * x)})

    factor = part.best_factor(scaled)
    if factor is not None:
        yield part.fit("gain", f"{name} is {factor:.4g} times the checkpoint's", scaled(factor))


def _unloaded(module: nn.Module, weights: Mapping[str, Weight]) -> Iterator[_Fault]:
    cause = "weights_not_loaded"
    for name, weight in weights.items():
        yield _Fault(cause, f"{name} is all zeros", {name: changed(weight, torch.zeros_like)})
        if not isinstance(weight, Tensor) or weight.ndim > 1:
            continue
        yield _Fault(cause, f"{name} is all ones", {name: torch.ones_like(weight)})
        # Some norms multiply by their weight, and others by one plus their weight.
        if name.endswith("weight") and is_norm(module.get_submodule(parent_of(name))):
            yield _Fault("offset", f"1 is added to {name}", {name: weight + 1})
            yield _Fault("offset", f"1 is not added to {name}", {name: weight - 1})


def _bias_of(name: str) -> str:
    return f"{name.removesuffix('weight')}bias"


def _exchanged(weights: Mapping[str, Weight]) -> Iterator[_Fault]:
    for first, second in itertools.combinations(weights, 2):
        is_alike = type(weights[first]) is type(weights[second])
        if not is_alike or weights[first].shape != weights[second].shape:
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
    module: nn.Module, weights: Mapping[str, Weight], world_size: int
) -> Iterator[_Fault]:
    def fault(name: str, axis: int, order: _Order, what: str) -> _Fault:
        weight = changed(weights[name], lambda x: x.index_select(axis, order.sources))
        return _Fault("swapped_shards", order.words.format(what), {name: weight})

    for name, weight in weights.items():
        if weight.ndim == 1:
            yield from (fault(name, 0, x, name) for x in _orders(weight.shape[0], world_size))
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
                both = {**alone.weights, **fault(bias, 0, order, bias).weights}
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
        held = _all_weights(part.module)
        axes = {name: axes_of(part.module, name).inputs for name in _last_projections(part)}
        if not axes or any(held[name].shape[axis] % world_size for name, axis in axes.items()):
            return None
        if axes.keys() & too_large(part.module):
            return None

        def zeroed(rank: int, axis: int, weight: Tensor) -> Tensor:
            weight = weight.clone()
            weight.chunk(world_size, axis)[rank].zero_()
            return weight

        def without(rank: int) -> Tensor:
            changes = {name: functools.partial(zeroed, rank, axis) for name, axis in axes.items()}
            return part.run(Change({name: changed(held[name], x) for name, x in changes.items()}))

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
