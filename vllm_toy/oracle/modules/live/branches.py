"""Finds a gain in what a layer adds to the stream, where the error that it leaves is within noise.

Along a token's path, a part that is 5% off moves the next kernel's Q, K and V by only its share of
the stream. Rounding moves them as far, but in no particular direction. So the reference finds the
direction that such a gain gives, and the device's error is measured along it.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.judge import LEAST_GAIN, MIN_GROUP
from vllm_toy.oracle.modules.live.sampled import SampledTokens
from vllm_toy.oracle.modules.replay import by_point
from vllm_toy.oracle.modules.row_errors import RowErrors, median
from vllm_toy.reference.layout import PartKind, Point
from vllm_toy.reference.module_map import ModuleMap

# How far the gain must move a row, in its noise. Weights that are rounded once move all rows alike,
# and a device lists the logprobs that its own errors favour.
_LEAST_EFFECT = 0.15
_LEAST_EFFECT_ON_LOGITS = 0.5
_SIGNIFICANCE = 6.0  # In standard errors.
_PROBE = 0.01  # Small enough to tip few routers.
_TOKENS_IN_A_PHASE = 32


class BranchGains:
    """The gains of each layer's attention and last part, fitted on some of a sample's tokens."""

    def __init__(self, sampled: SampledTokens) -> None:
        self.sampled = sampled
        self._tokens = _probed_tokens(sampled)
        few = sampled.only(self._tokens)
        streams: dict[Point, Tensor] = {}
        exact = few.replay(before=functools.partial(_note_stream, few.modules, streams))
        # Every second layer is left alone, so that each gain is seen apart from earlier ones.
        choices = list(itertools.product((0, -1), (0, 1)))
        probes = [few.replay(before=_Probe(few.modules, streams, *x).before) for x in choices]
        few.reference.run([run for replay in (exact, *probes) for run in replay.runs()])
        self._exact = exact.comparisons
        self._probes = {x: probe.comparisons for x, probe in zip(choices, probes, strict=True)}

    def suspects(self, errors: RowErrors) -> Tensor:
        """Mask, as `[tokens, points]`, the phases that show a gain in the layer before a point."""
        mask = torch.zeros_like(errors.is_tied)
        budget = errors.budget()[self._tokens]
        is_decode = errors.is_decode[self._tokens]
        least = LEAST_GAIN * self.sampled.reference.roundings.of_ops
        for places, gain, strength in self.fits(budget):
            is_logits = self._exact[places[0]].operand is None
            effect = _LEAST_EFFECT_ON_LOGITS if is_logits else _LEAST_EFFECT
            for phase in is_decode.unique():
                rows = (is_decode == phase) & gain.isfinite()
                if _is_clear(gain[rows], (effect / median(strength[rows])).clamp(min=least)):
                    mask[:, places] |= (errors.is_decode == phase)[:, None]
        return mask & ~errors.error.isnan()

    def fits(self, budget: Tensor) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """Yield a point's places, each token's gain, and how many noises a gain of 1 moves it."""
        layers = self.sampled.modules.layers
        for places in by_point(self._exact):
            ran = [x.layer for x in self._exact[places[0]].parts if x.layer and x.layer in layers]
            error = self._in_noise(places, budget, [self._exact[x].got for x in places])
            for (_, parity), probe in self._probes.items():
                if ran and list(layers).index(ran[0]) % 2 == parity:
                    moved = self._in_noise(places, budget, [probe[x].expected for x in places])
                    size = moved.norm(dim=1)
                    gain = _PROBE * torch.linalg.vecdot(error, moved) / size.square()
                    yield places, gain, size / _PROBE / len(places) ** 0.5

    def _in_noise(self, places: list[int], budget: Tensor, values: Sequence[Tensor]) -> Tensor:
        return in_noise(values, [self._exact[x].expected for x in places], budget[:, places])


def in_noise(values: Sequence[Tensor], expected: Sequence[Tensor], budget: Tensor) -> Tensor:
    """Return the differences of several `[tokens, width]`, side by side and over their noise."""
    pairs = zip(values, expected, budget.T, strict=True)
    return torch.cat([(x - right) / noise[:, None] for x, right, noise in pairs], dim=1)


def _is_clear(gain: Tensor, least: Tensor) -> bool:
    if len(gain) < MIN_GROUP:
        return False
    middle = median(gain)
    standard_error = 1.25 * 1.48 * median((gain - middle).abs()) / len(gain) ** 0.5
    return bool(middle.abs() > least and middle.abs() > _SIGNIFICANCE * standard_error)


def _probed_tokens(sampled: SampledTokens) -> Tensor:
    """Pick different ids in each phase, since a token repeats its rounding, and logits first."""
    tensors = sampled.sample.tensors
    order = torch.randperm(len(sampled.sample), generator=torch.Generator().manual_seed(0))
    order = order[(~tensors[keys.HAS_LOGITS][order]).byte().argsort(stable=True)]
    phases: dict[bool, dict[int, int]] = {False: {}, True: {}}
    for place in order.tolist():
        picked = phases[bool(tensors[keys.IS_DECODE][place])]
        if len(picked) < _TOKENS_IN_A_PHASE:
            picked.setdefault(int(tensors[keys.TOKEN_IDS][place]), place)
    return torch.tensor(sorted(place for picked in phases.values() for place in picked.values()))


def _note_stream(modules: ModuleMap, streams: dict[Point, Tensor], point: Point, x: Tensor) -> None:
    if point.is_output and point.module in modules.layers:
        streams[point] = x.clone()


class _Probe:
    """Enlarges one branch in every second layer, and takes the exact stream after the others."""

    def __init__(
        self, modules: ModuleMap, streams: dict[Point, Tensor], branch: int, parity: int
    ) -> None:
        self._modules = modules
        self._streams = streams
        self._layers = set(list(modules.layers)[parity::2])
        self._enlarged = set()
        for layer in self._layers:
            parts = [x.name for x in modules.parts_in(layer) if x.kind != PartKind.NORM]
            self._enlarged.update(parts[branch:][:1])
        self._branch: Tensor | None = None  # The result that was just enlarged.

    def before(self, point: Point, x: Tensor) -> None:
        branch, self._branch = self._branch, None
        if not point.is_output:
            # A norm on the branch would undo the gain, so it gets one too.
            part = self._modules.parts.get(point.module)
            is_norm = part is not None and part.id.kind == PartKind.NORM
            if is_norm and branch is not None and torch.equal(x, branch):
                self._enlarged.add(point.module)
        elif point.module in self._enlarged:
            self._branch = x.mul_(1 + _PROBE).clone()
        elif point.module not in self._layers and point in self._streams:
            x.copy_(self._streams[point])
