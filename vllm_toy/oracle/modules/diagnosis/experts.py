"""Which experts the device added up in each row, and with which weights."""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from vllm_toy.oracle.modules.diagnosis.isolated import Isolated
from vllm_toy.oracle.modules.diagnosis.target import Fit, Target, is_about, least_squares
from vllm_toy.oracle.wording import numbered

_CAUSE = "routing"
_ROWS_FOR_ALL_EXPERTS = 32
_SAME_WEIGHT = 0.05


@dataclass(frozen=True)
class Routed:
    """The reference's call of its experts, in the target's rows."""

    target: Target
    experts: nn.Module
    hidden: Tensor  # [n, width]
    chosen: Tensor  # [n, k]
    weights: Tensor  # [n, k]
    logits: Tensor | None  # [n, experts]
    scale: float  # The configuration's, which `weights` include.

    @classmethod
    def of(cls, part: Isolated) -> "Routed | None":
        """Return the part's call of its experts if they are one module, as they usually are."""
        children = list(part.module.children())
        stacked = [x for x in children if any(w.ndim == 3 for w in x.parameters(recurse=False))]
        if len(stacked) != 1:
            return None
        experts = stacked[0]
        calls: list[tuple[Tensor, ...]] = []
        with experts.register_forward_pre_hook(lambda _, args: calls.append(args)):
            part.run()
        if len(calls) != 1 or len(calls[0]) != 3:
            return None
        hidden, chosen, weights = calls[0]
        if chosen.is_floating_point() or chosen.shape != weights.shape:
            return None
        hidden, chosen, weights = (x.flatten(0, -2)[part.picked] for x in calls[0])
        if hidden.shape != part.target.got.shape:
            return None
        shape = (_num_experts(experts), hidden.shape[1])
        routers = [x for x in part.module.parameters() if x.shape == shape]
        logits = hidden @ routers[0].T if len(routers) == 1 else None
        scale = part.failure.setting("routed_scaling_factor") or 1.0
        return cls(part.target, experts, hidden, chosen, weights, logits, scale)

    def total(self, chosen: Tensor, weights: Tensor) -> Tensor:
        return self.experts(self.hidden, chosen, weights)

    def scaled(self) -> Iterator[Fit]:
        """One gain, on the routed experts or on the shared ones."""
        target = self.target
        routed = self.total(self.chosen, self.weights)
        shared = target.expected - routed
        has_shared = shared.norm() > target.noise.norm()
        gain = 1 + target.factor(routed, target.error)
        predicted = shared + gain * routed
        scale = f"the routed scale of {self.scale:g}"
        if self.scale != 1 and is_about(gain, self.scale):
            yield target.fit(_CAUSE, f"{scale} is applied twice", predicted)
        elif self.scale != 1 and is_about(gain, 1 / self.scale):
            yield target.fit(_CAUSE, f"{scale} is left out", predicted)
        elif has_shared:
            yield target.fit(_CAUSE, f"the routed experts count {gain:.4g} times", predicted)
        if has_shared:
            gain = 1 + target.factor(shared, target.error)
            predicted = routed + gain * shared
            if abs(gain) < 0.01:
                yield target.fit("zeros", "the shared experts are not added", predicted)
            else:
                yield target.fit("gain", f"the shared experts count {gain:.4g} times", predicted)

    def reweighted(self) -> Iterator[Fit]:
        shared = self.target.expected - self.total(self.chosen, self.weights)
        for condition, weights in self._other_weights():
            yield self.target.fit(_CAUSE, condition, shared + self.total(self.chosen, weights))

    def rerouted(self) -> Iterator[Fit]:
        target = self.target
        shared = target.expected - self.total(self.chosen, self.weights)
        few = slice(None, None, math.ceil(len(shared) / _ROWS_FOR_ALL_EXPERTS))
        sample = replace(
            self,
            target=target[few],
            hidden=self.hidden[few],
            chosen=self.chosen[few],
            weights=self.weights[few],
        )
        yield sample._fitted_routing(shared[few])

    def _other_weights(self) -> Iterator[tuple[str, Tensor]]:
        normalised = self.scale * self.weights / self.weights.sum(dim=1, keepdim=True)
        yield "the top-k weights are renormalised, which this model does not do", normalised
        if self.logits is None:
            return
        for scores in (self.logits.softmax(dim=1), self.logits.sigmoid()):
            weights = self.scale * scores.gather(1, self.chosen)
            yield "the top-k weights are not renormalised", weights

    def _fitted_routing(self, shared: Tensor) -> Fit:
        """Each row as a weighted sum of any k experts."""
        target = self.target
        ones = torch.ones(len(shared), 1)
        every = range(_num_experts(self.experts))
        outputs = torch.stack([self.total((ones * x).long(), ones) for x in every], dim=2)
        routed = target.got - shared
        strength = least_squares(outputs, routed).abs() * outputs.norm(dim=1)
        used = strength.topk(self.chosen.shape[1], dim=1).indices
        columns = outputs.gather(2, used[:, None].expand(-1, outputs.shape[1], -1))
        weights = least_squares(columns, routed).float()

        by_expert = torch.zeros(len(shared), len(every))
        meant = by_expert.scatter(1, self.chosen, self.weights)
        found = by_expert.scatter(1, used, weights)
        floor = _SAME_WEIGHT * self.weights.abs().amin(dim=1, keepdim=True)
        is_missing = (meant != 0) & (found.abs() < floor)
        is_extra = (meant == 0) & (found.abs() > floor)
        swap = self._swap(shared, is_missing, is_extra)
        if swap is not None and swap.holds:
            return swap
        condition = _describe(meant, found, is_missing, is_extra)
        return target.fit(_CAUSE, condition, shared + self.total(used, weights))

    def _swap(self, shared: Tensor, is_missing: Tensor, is_extra: Tensor) -> Fit | None:
        changed = (row.nonzero().flatten().tolist() for row in is_missing | is_extra)
        pairs = collections.Counter(tuple(experts) for experts in changed if len(experts) == 2)
        if not pairs or len(shared) < 2:
            return None
        first, second = pairs.most_common(1)[0][0]
        order = torch.arange(is_missing.shape[1])
        order[first] = second
        order[second] = first
        predicted = shared + self.total(order[self.chosen], self.weights)
        return self.target.fit(_CAUSE, f"experts {first} and {second} are swapped", predicted)


def _num_experts(experts: nn.Module) -> int:
    return next(len(weight) for weight in experts.parameters() if weight.ndim == 3)


def _listed(flags: Tensor) -> str:
    return numbered("expert", flags.nonzero().flatten().tolist())


def _describe(meant: Tensor, found: Tensor, is_missing: Tensor, is_extra: Tensor) -> str:
    """All are `[n, experts]`. The first two are weights."""
    if is_extra.any():
        row = int(is_extra.any(dim=1).byte().argmax())
        used = (meant[row] != 0) & ~is_missing[row] | is_extra[row]
        example = f"{_listed(used)} in place of {_listed(meant[row] != 0)}"
        return f"other experts are chosen, such as {example}"
    if is_missing.any():
        return f"nothing is added for {_listed(is_missing.any(dim=0))}"
    gains = (found / meant).where(meant != 0, 1.0)
    deviation = (gains - 1).abs()
    is_off = deviation > deviation.max() / 4
    extent = f"{gains[is_off].min():.3g} to {gains[is_off].max():.3g}"
    return f"the weights of {_listed(is_off.any(dim=0))} are {extent} times the router's"
