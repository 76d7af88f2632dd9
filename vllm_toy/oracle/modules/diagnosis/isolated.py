"""One module of the reference, on the input that the device's had, to try faults on."""

import contextlib
import contextvars
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from vllm_toy.oracle.modules.case import replay_of
from vllm_toy.oracle.modules.diagnosis.target import FailingPart, Fit, Target, likeness
from vllm_toy.oracle.modules.replay import NOISY_RUNS
from vllm_toy.reference.device import full_precision
from vllm_toy.reference.layout import PartKind, last_name, parent_of
from vllm_toy.reference.model import as_sequence, first_tensor
from vllm_toy.reference.noise import EXACT, Noise
from vllm_toy.reference.run import CURRENT, Observer, Run
from vllm_toy.reference.weights import ExpertStack

Weight = Tensor | ExpertStack

# These can be run on the wrong rows alone.
_BY_ROW = (PartKind.NORM, PartKind.MLP, PartKind.EXPERTS)
_NEAR = 20.0  # A fault that misses by less than this many times the noise has its own measured.
_STEPS = 6
_PROMISING = 0.3  # A cosine between the error and what a factor does.


@dataclass(frozen=True)
class Change:
    weights: Mapping[str, Weight] = field(default_factory=dict)
    keywords: Mapping[str, object] = field(default_factory=dict)  # Of the module's `forward`.
    hidden: Tensor | None = None  # In place of its input.
    observer: Observer = field(default_factory=Observer)


NO_CHANGE = Change()


@dataclass(frozen=True)
class Isolated:
    failure: FailingPart
    target: Target
    module: nn.Module
    args: tuple[object, ...]
    keywords: Mapping[str, object]
    picked: Tensor  # [n]: the target's rows among the module's

    @property
    def hidden(self) -> Tensor:
        hidden = first_tensor([*self.args, *self.keywords.values()])
        assert hidden is not None
        return hidden

    @property
    def is_in_decoder(self) -> bool:
        return self.failure.reference.modules.has_tokens(self.failure.spec.part)

    def run(self, change: Change = NO_CHANGE, seed: int | None = None) -> Tensor:
        """Return the result in the target's rows. With a `seed`, each op is disturbed."""
        return self.all_rows(change, seed)[self.picked]

    def all_rows(self, change: Change = NO_CHANGE, seed: int | None = None) -> Tensor:
        reference = self.failure.reference
        noise = Noise(EXACT) if seed is None else Noise(reference.roundings, seed)
        noise.in_layer = True
        run = Run({}, self.picked, noise, change.observer, in_decoder=self.is_in_decoder)
        hidden = self.hidden
        new = hidden if change.hidden is None else change.hidden
        args = [new if x is hidden else x for x in self.args]
        keywords = {name: new if x is hidden else x for name, x in self.keywords.items()}
        keywords.update(change.keywords)

        def forward() -> object:
            CURRENT.set(run)
            with contextlib.nullcontext() if seed is None else noise:
                # The class's own, since the reference has taken over that of the instance.
                return type(self.module).forward(self.module, *args, **keywords)

        with _weights_replaced(self.module, change.weights):
            result = contextvars.Context().run(forward)
        output = first_tensor(as_sequence(result))
        assert output is not None
        return output.flatten(0, -2)

    def fit(self, cause: str, condition: str, change: Change) -> Fit:
        predicted = self.run(change)
        fit = self.target.fit(cause, condition, predicted)
        left = (self.target.got - predicted).norm()
        if fit.holds or fit.misfit > _NEAR or left > self.target.error.norm() / 2:
            return fit
        # Another formula has another noise: a sharper softmax has more.
        moved = torch.stack([self.run(change, seed) - predicted for seed in range(NOISY_RUNS)])
        noise = moved.square().sum(dim=2).mean(dim=0).sqrt()
        return self.target.fit(cause, condition, predicted, noise)

    def best_factor(self, scaled: Callable[[float], Change]) -> float | None:
        """The positive factor that comes closest to the device, by the secant method."""
        target = self.target
        last = 1.0
        last_result = target.expected
        factor = 1.05
        for step in range(_STEPS):
            result = self.run(scaled(factor))
            slope = (result - last_result) / (factor - last)
            if step == 0 and not abs(likeness(slope, target.error)) >= _PROMISING:
                return None
            move = target.factor(slope, target.got - result)
            last = factor
            last_result = result
            factor = min(max(factor + move, factor / 4), factor * 4)
            if abs(factor - last) < 1e-4 * factor:
                break
        return factor


def weight_named(module: nn.Module, name: str) -> Weight:
    """Return a weight as the module's `forward` finds it."""
    weight = operator.attrgetter(name)(module)
    return weight if isinstance(weight, ExpertStack) else weight.detach()


def changed(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    """Apply `change` to a weight, or to each expert's matrix as that is read."""
    return weight.mapped(change) if isinstance(weight, ExpertStack) else change(weight)


def _put(module: nn.Module, name: str, weight: Weight) -> None:
    owner = module.get_submodule(parent_of(name))
    if isinstance(weight, ExpertStack):
        vars(owner)[last_name(name)] = weight
    else:
        getattr(owner, last_name(name)).data = weight


@contextlib.contextmanager
def _weights_replaced(module: nn.Module, weights: Mapping[str, Weight]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for name, weight in weights.items():
            restore.callback(_put, module, name, weight_named(module, name))
            _put(module, name, weight)
        yield


@contextlib.contextmanager
def isolated(failure: FailingPart, target: Target) -> Iterator[Isolated | None]:
    """Yield the part with its weights loaded, if one call of one module gives its result.

    It is on the CPU, wherever the reference is.
    """
    failure = replace(failure, reference=failure.reference.on_cpu)
    part = _capture(failure, target)
    if part is None:
        yield None
        return
    weights = failure.reference.weights
    with contextlib.ExitStack() as stack:
        stack.enter_context(full_precision())
        stack.callback(weights.release)
        for layer in failure.spec.layers:
            stack.enter_context(weights.loaded(layer))
        yield _aligned(part)


def _capture(failure: FailingPart, target: Target) -> Isolated | None:
    reference = failure.reference
    path = failure.spec.part
    if path in reference.modules.stacks or failure.spec.kind in (
        PartKind.GLUE,
        PartKind.EMBEDDING,
        PartKind.LOGITS,
    ):
        return None
    module = reference.model.get_submodule(path)
    calls: list[Isolated] = []

    def note(module: nn.Module, args: tuple[object, ...], keywords: dict[str, object]) -> None:
        # The replay then writes the device's input into these very tensors.
        if first_tensor([*args, *keywords.values()]) is not None:
            calls.append(Isolated(failure, target, module, args, keywords, target.index))

    with module.register_forward_pre_hook(note, with_kwargs=True):
        replay_of(reference, failure.tensors, failure.spec).run()
    return calls[-1] if len(calls) == failure.comparison.point.turn + 1 else None


def _aligned(part: Isolated) -> Isolated | None:
    failure = part.failure
    target = part.target
    num_rows = len(failure.got)
    # A projector's rows stand among those of the text.
    masks = [x.rows for x in failure.comparison.charges if x.part.name == failure.spec.part]
    if masks and masks[0] is not None:
        num_rows = int(masks[0].sum())
        part = replace(part, picked=masks[0].cumsum(dim=0)[target.index] - 1)
    hidden = part.hidden
    is_by_row = failure.spec.kind in _BY_ROW and len(part.args) == 1 and not part.keywords
    if is_by_row and hidden.shape[:-1].numel() == num_rows:
        rows = hidden.flatten(0, -2)[part.picked]
        num_rows = len(rows)
        rows = rows.view(*[1] * (hidden.ndim - 2), *rows.shape)
        part = replace(part, args=(rows,), picked=torch.arange(num_rows))
    result = part.all_rows()
    if result.shape != (num_rows, target.expected.shape[1]):
        return None
    moved = (result[part.picked] - target.expected).norm(dim=1)
    return part if (moved / target.noise).median() <= 1 else None
