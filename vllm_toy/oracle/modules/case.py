"""The stored form of one part on one request: a case that replays with the checkpoint alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import msgspec
import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import count, integer, keyword
from vllm_toy.oracle.modules.activations import Activations, Observed
from vllm_toy.oracle.modules.batch import Batch, Logprobs
from vllm_toy.oracle.modules.replay import Replay
from vllm_toy.reference.layout import AttentionTensor, Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import Roundings
from vllm_toy.reference.source import Formats, Source

_INPUT = "input/"
_HELD = "held/"
_INNER = "inner/"
_SCORES = "scores/"
_JUDGED = "judged"
_SIZES = "sizes"


Value = TypeVar("Value")


def _as(kind: type[Value]) -> Callable[[str, object], Value]:
    def parse(name: str, value: object) -> Value:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise InputError(f"{name} is damaged: {error}") from None

    return parse


def private_names(overrides: Mapping[str, object]) -> Iterator[str]:
    for name, value in overrides.items():
        if name.startswith("_"):
            yield name
        if isinstance(value, Mapping):
            yield from private_names(value)


def _source(name: str, value: object) -> Source:
    """Parse the checkpoint's source. A file may not run code, or choose where downloads go."""
    source = _as(Source)(name, value)
    # Such as `_attn_implementation`, which can name a kernel on the hub.
    private = next(private_names(source.overrides), None)
    if private is not None:
        raise InputError(f"a case may not set {private} in the model's configuration")
    return replace(source, trust_remote_code=False, download_dir=None)


@dataclass(frozen=True)
class PartSpec:
    source: Source = keyword(_source, Source(""))
    formats: Formats = keyword(_as(Formats), Formats("float32"), always_stated=True)
    part: str = keyword(_as(str), "")
    kind: str = keyword(_as(str), "")
    point: str = keyword(_as(str), "")  # Where its result is compared.
    layers: tuple[str, ...] = keyword(_as(tuple[str, ...]), ())  # The others are not run.
    prompt_length: int = keyword(count, 1)
    rank: int = keyword(integer, 0)
    world_size: int = keyword(count, 1)


def pack(batch: Batch, held: Mapping[Point, Tensor], is_judged: Tensor) -> dict[str, Tensor]:
    """Return a case's tensors. `held` is the device's `[rows, width]` up to the point."""
    assert isinstance(batch.outputs, Logprobs), "cases store no other outputs"
    tensors = {_INPUT + name: x for name, x in batch.inputs.items()}
    tensors |= {_SCORES + name: x for name, x in batch.outputs._asdict().items()}
    tensors |= {_HELD + str(point): x for point, x in held.items()}
    return tensors | {_JUDGED: is_judged}


def pack_inner(inner: Mapping[AttentionTensor, Tensor]) -> dict[str, Tensor]:
    """Add the tensors inside an attention part, each `[ranks, rows, width]`."""
    return {_INNER + slot: x for slot, x in inner.items()}


def pack_sizes(sizes: Tensor) -> dict[str, Tensor]:
    """Add the norms of the reference's judged rows, by which a replay knows its checkpoint."""
    return {_SIZES: sizes}


def join_judged_rows(cases: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Return the tensors of one case, with only the judged rows of cases that share their points.

    That is for a part which computes each row by itself.
    """

    def joined(name: str, axis: int) -> Tensor:
        rows = (x[name].movedim(axis, 0)[x[_JUDGED]] for x in cases)
        return torch.cat([x.float() if x.is_floating_point() else x for x in rows]).movedim(0, axis)

    tensors = {name: joined(name, 0) for name in cases[0] if name.startswith((_HELD, _JUDGED))}
    tensors |= {name: x[:0] for name, x in cases[0].items() if name.startswith(_SCORES)}
    return tensors | {f"{_INPUT}input_ids": joined(f"{_INPUT}input_ids", 1)}


def inner_in(tensors: Mapping[str, Tensor]) -> dict[AttentionTensor, Tensor]:
    return {slot: tensors[_INNER + slot] for slot in AttentionTensor if _INNER + slot in tensors}


def judged_in(tensors: Mapping[str, Tensor]) -> Tensor:
    return tensors[_JUDGED]


def sizes_in(tensors: Mapping[str, Tensor]) -> Tensor | None:
    return tensors.get(_SIZES)


def held_in(tensors: Mapping[str, Tensor]) -> dict[Point, Tensor]:
    return {Point.parse(name): x for name, x in _starting(tensors, _HELD).items()}


def _starting(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def logprobs_in(tensors: Mapping[str, Tensor]) -> Logprobs:
    scores = _starting(tensors, _SCORES)
    if set(scores) != set(Logprobs._fields) or not {f"{_INPUT}input_ids", _JUDGED} <= set(tensors):
        raise InputError("the case lacks its request's tokens, logprobs or rows")
    return Logprobs(**scores)


def inputs_in(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return _starting(tensors, _INPUT)


def replay_of(
    reference: ReferenceModel,
    tensors: Mapping[str, Tensor],
    spec: PartSpec,
    noisy: Sequence[Roundings] = (),
    num_rerouted: int = 0,
    before: Callable[[Point, Tensor], None] | None = None,
) -> Replay:
    """Return a replay that runs only the case's layers, and ends at its point."""
    batch = Batch.of_request(0, inputs_in(tensors), spec.prompt_length, logprobs_in(tensors))
    skipped = reference.modules.layers_besides(spec.layers)
    last = Point.parse(spec.point)
    activations = SavedActivations(tensors, spec)
    return Replay(reference, batch, activations, noisy, num_rerouted, (), skipped, last, before)


class SavedActivations(Activations):
    """The activations in a case. Only those at its point are judged."""

    def __init__(self, tensors: Mapping[str, Tensor], spec: PartSpec) -> None:
        self._held = held_in(tensors)
        self._is_judged = judged_in(tensors)
        self._spec = spec

    def judged_outputs(self, positions: Tensor) -> Tensor:
        return self._is_judged

    def observed(self, point: Point, expected: Tensor) -> Observed | None:
        held = self._held.get(point)
        if held is None:
            return None
        if held.shape != expected.shape:
            raise InputError(
                f"the case has {list(held.shape)} at {point}, and this checkpoint "
                f"{list(expected.shape)}"
            )
        is_judged = self._is_judged
        if str(point) != self._spec.point:
            is_judged = torch.zeros(len(held), dtype=torch.bool)
        return Observed({self._spec.rank: held.float()}, is_judged)
