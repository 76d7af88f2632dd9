"""Each rank's Q, K, V and kernel output, from the case, beside those of the reference's call."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.oracle.finding import Numbering
from vllm_toy.oracle.modules.diagnosis.attention_faults import only_call, scale_of
from vllm_toy.oracle.modules.diagnosis.isolated import Isolated
from vllm_toy.oracle.modules.rows import ROW_LIMIT
from vllm_toy.oracle.modules.spec import inner_in
from vllm_toy.reference.layout import AttentionTensor
from vllm_toy.reference.noise import least_noise
from vllm_toy.reference.run import Attended

_MEDIAN_LIMIT = 2.2  # In multiples of the noise.
_NOISY_CALLS = 2


@dataclass(frozen=True)
class Rank:
    """One rank's heads. Tensors are `[rows, heads, D]`."""

    number: int
    numbering: Numbering
    got: Mapping[AttentionTensor, Tensor]
    expected: Mapping[AttentionTensor, Tensor]
    noise: Mapping[AttentionTensor, Tensor]  # [rows]
    query_gain: float  # By which the device's queries are meant to differ.

    def ratio(self, slot: AttentionTensor) -> Tensor:
        error = (self.got[slot].float() - self.expected[slot]).flatten(1).norm(dim=1)
        return (error / self.noise[slot].clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)

    def is_off(self, slot: AttentionTensor, rows: Tensor) -> bool:
        """In most of these rows; or far off in any key or value that they may read."""
        ratio = self.ratio(slot)
        is_history = slot in (AttentionTensor.KEY, AttentionTensor.VALUE)
        is_far = is_history and ratio.max() > 2 * ROW_LIMIT
        return bool(is_far or ratio[rows].median() > _MEDIAN_LIMIT)

    def keeps_lengths(self, slot: AttentionTensor) -> bool:
        """As a rotation by wrong angles does."""
        moved = self.got[slot].float().norm(dim=2) - self.expected[slot].norm(dim=2)
        return bool((moved.norm(dim=1) <= self.noise[slot]).all())


def ranks_of(part: Isolated, call: Attended) -> Iterator[Rank]:
    """It stops at the first rank whose tensors do not fit the reference's."""
    inner = inner_in(part.failure.tensors)
    exact = _by_slot(call)
    if not exact.keys() <= inner.keys():
        return
    noisy = [only_call(part, seed=seed) for seed in range(_NOISY_CALLS)]
    disturbed = [_by_slot(x) for x in noisy if x is not None]
    rounding = part.failure.reference.roundings.of_ops
    world_size = len(inner[AttentionTensor.QUERY])
    for number in range(world_size):
        got = _held_by(number, inner, exact)
        if got is None:
            return
        heads = {
            slot: _heads_of(number, world_size, held=got[slot].shape[1], total=x.shape[1])
            for slot, x in exact.items()
        }
        expected = {slot: x[:, heads[slot]] for slot, x in exact.items()}
        if any(got[slot].shape != x.shape for slot, x in expected.items()):
            return
        noise = {
            slot: _noise(x, [run[slot][:, heads[slot]] for run in disturbed], rounding)
            for slot, x in expected.items()
        }
        gain = _query_gain(call, got[AttentionTensor.QUERY], expected[AttentionTensor.QUERY])
        expected[AttentionTensor.QUERY] = gain * expected[AttentionTensor.QUERY]
        noise[AttentionTensor.QUERY] = gain * noise[AttentionTensor.QUERY]
        numbering = Numbering(heads[AttentionTensor.QUERY].start, heads[AttentionTensor.KEY].start)
        yield Rank(number, numbering, got, expected, noise, gain)


def _by_slot(call: Attended) -> dict[AttentionTensor, Tensor]:
    """Each `[rows, heads, D]`."""
    return {
        AttentionTensor.QUERY: call.query.transpose(1, 2).flatten(0, 1),
        AttentionTensor.KEY: call.key.transpose(1, 2).flatten(0, 1),
        AttentionTensor.VALUE: call.value.transpose(1, 2).flatten(0, 1),
        AttentionTensor.ATTENDED: call.output.flatten(0, 1),
    }


def _held_by(
    rank: int, inner: Mapping[AttentionTensor, Tensor], exact: Mapping[AttentionTensor, Tensor]
) -> dict[AttentionTensor, Tensor] | None:
    """From `[ranks, rows, width]` to `[rows, heads, D]`. None if a shape does not allow that."""
    num_rows, _, head_size = exact[AttentionTensor.QUERY].shape
    world_size = len(inner[AttentionTensor.QUERY])
    held = {}
    for slot, x in inner.items():
        size = exact[slot].shape[2] if slot in exact else head_size
        if x.shape[:2] != (world_size, num_rows) or x.shape[2] % size:
            return None
        held[slot] = x[rank].view(num_rows, -1, size)
    return held


def _noise(expected: Tensor, disturbed: list[Tensor], rounding: float) -> Tensor:
    """`[rows]`, from tensors of `[rows, heads, D]`."""
    moved = torch.stack([x - expected for x in disturbed])
    spread = moved.square().sum(dim=(2, 3)).mean(dim=0).sqrt()
    return spread.maximum(least_noise(rounding, expected.flatten(1).norm(dim=1)))


def _heads_of(rank: int, world_size: int, held: int, total: int) -> slice:
    """Ranks share a head where there are too few, and a tower may be whole on each."""
    first = 0 if held >= total else rank * total // world_size
    return slice(first, first + held)


def _query_gain(call: Attended, got: Tensor, expected: Tensor) -> float:
    """Where transformers scales the queries, an engine may leave that to its kernel."""
    unscaled = got.shape[2] ** 0.5
    is_larger = got.float().norm() > unscaled**0.5 * expected.norm()
    return unscaled if scale_of(call) == 1 and is_larger else 1.0
