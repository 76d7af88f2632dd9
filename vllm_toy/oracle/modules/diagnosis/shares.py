"""Under tensor parallelism, each rank's share of the last projection, before the all-reduce."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from vllm_toy.oracle.modules.diagnosis.isolated import Change, Isolated
from vllm_toy.oracle.modules.diagnosis.target import Fit, least_squares
from vllm_toy.oracle.modules.diagnosis.weight_faults import axes_of
from vllm_toy.oracle.wording import numbered
from vllm_toy.reference.layout import PartKind

_SIGNIFICANT = 6.0  # In standard errors.
_MINOR = 0.2  # Of the largest rank's deviation. Shares are not quite independent.


@dataclass(frozen=True)
class Shares:
    part: Isolated
    by_rank: list[Tensor]  # Each [n, width].

    @classmethod
    def of(cls, part: Isolated) -> "Shares | None":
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
        """Those whose share the device's result does not hold once, unless all are alike."""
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
