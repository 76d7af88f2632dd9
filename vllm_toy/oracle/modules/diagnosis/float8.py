"""Float8 where the device did not declare it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vllm_toy.oracle.finding import Explanation
from vllm_toy.oracle.modules.diagnosis.isolated import Change, Isolated, Weight, changed
from vllm_toy.oracle.modules.diagnosis.target import Fit, Target, likeness
from vllm_toy.oracle.modules.diagnosis.weight_faults import weights_of

_CAUSE = "coarser_dtype"
_SINGLE_LAYERS = 4  # Of a part with more, such as one with many experts, only the last are tried.
_ALIKE = 0.4  # A cosine between two errors. Unrelated ones stay near zero.


class _Format(NamedTuple):
    dtype: torch.dtype
    scaling: str  # In words.
    largest: Callable[[Tensor], Tensor] | None  # What its scale maps to the largest number.

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{self.scaling}"

    def round(self, x: Tensor) -> Tensor:
        limit = torch.finfo(self.dtype).max
        scale = 1.0 if self.largest is None else self.largest(x.abs()).clamp(min=1e-30) / limit
        return (x / scale).clamp(-limit, limit).to(self.dtype).float() * scale


_FORMATS = (
    _Format(torch.float8_e4m3fn, "", None),
    _Format(torch.float8_e4m3fn, ", with a scale for each row", lambda x: x.amax(-1, keepdim=True)),
    _Format(torch.float8_e4m3fn, ", with one scale", torch.amax),
    _Format(torch.float8_e5m2, "", None),
)


def of_output(target: Target) -> Iterator[Fit]:
    """Try a rounded output. Noise can tip a value to the next number, so either is accepted."""
    reach = 3 * target.noise[:, None] / target.got.shape[1] ** 0.5
    nearest = target.got.clamp(target.expected - reach, target.expected + reach)
    for number_format in _FORMATS:
        condition = f"its output is rounded to {number_format}"
        yield target.fit(_CAUSE, condition, number_format.round(nearest))


def fits(part: Isolated) -> Iterator[Fit]:
    for number_format in _FORMATS:
        rounded = Change(hidden=number_format.round(part.hidden))
        yield part.fit(_CAUSE, f"its input is rounded to {number_format}", rounded)
        if matrices := _rounded_matrices(part, number_format):
            yield part.fit(_CAUSE, f"its weights are rounded to {number_format}", Change(matrices))


def likely(part: Isolated) -> Explanation | None:
    """Look for the mark of the first roundings, since a chain of them cannot be repeated."""
    target = part.target
    for number_format in _FORMATS:
        for what, result in _partly_rounded(part, number_format):
            effect = result - target.expected
            cosine = likeness(effect, target.error)
            if cosine > _ALIKE and effect.norm() < 1.5 * target.error.norm():
                evidence = (
                    f"Likely cause: {what} rounded to {number_format}. The error follows the one "
                    f"that this gives, with a cosine of {cosine:.2f}."
                )
                return Explanation(_CAUSE, evidence)
    return None


def _rounded_matrices(part: Isolated, number_format: _Format) -> dict[str, Weight]:
    weights = weights_of(part.module).items()
    return {name: changed(x, number_format.round) for name, x in weights if x.ndim > 1}


def _partly_rounded(part: Isolated, number_format: _Format) -> Iterator[tuple[str, Tensor]]:
    def round_input(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return number_format.round(args[0])

    def with_rounded_inputs(layers: Iterable[nn.Module]) -> Tensor:
        with contextlib.ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(round_input))
            return part.run()

    linear = {name: x for name, x in part.module.named_modules() if isinstance(x, nn.Linear)}
    yield "activations are", with_rounded_inputs(linear.values())
    for name in list(linear)[-_SINGLE_LAYERS:]:
        yield f"the input of {name or 'the layer'} is", with_rounded_inputs([linear[name]])
    yield "weights are", part.run(Change(_rounded_matrices(part, number_format)))
