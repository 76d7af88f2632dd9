"""Faults in what is done to the logits after the output head, such as a missing softcap."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_toy.oracle.modules.batch import Columns
from vllm_toy.oracle.modules.case import replay_of
from vllm_toy.oracle.modules.diagnosis.target import FailingPart, Fit, Target
from vllm_toy.reference.layout import Point
from vllm_toy.reference.noise import least_noise

_CAPS = torch.logspace(0, 3, 2000)


def fits(failure: FailingPart, target: Target) -> Iterator[Fit]:
    raw = _before_the_cap(failure, target)
    if raw is None:
        return
    noise = least_noise(failure.reference.roundings.of_ops, raw.norm(dim=1))
    meant = failure.setting("final_logit_softcapping")
    if meant:
        condition = f"the final softcap of {meant:g} is missing"
        uncapped = target.fit("softcap_dropped", condition, _centred(raw), noise)
        yield uncapped
        if uncapped.holds:
            return
    capped = _centred(_CAPS[:, None, None] * torch.tanh(raw / _CAPS[:, None, None]))
    best = int((capped - target.got).square().sum(dim=(1, 2)).argmin())
    instead = f"not at {meant:g}" if meant else "though the model has no final softcap"
    condition = f"the logits are capped at {_CAPS[best]:.3g}, {instead}"
    yield target.fit("gain", condition, capped[best], noise)


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(dim=-1, keepdim=True)


def _before_the_cap(failure: FailingPart, target: Target) -> Tensor | None:
    """The output head's result at the target's tokens, `[n, k]`."""
    reference = failure.reference
    head = reference.model.get_output_embeddings()
    comparison = failure.comparison
    view = comparison.view
    assert isinstance(view, Columns)
    token_ids = view.ids[target.index, view.measured]
    found = []

    def note(point: Point, x: Tensor) -> None:
        if point.is_output and reference.modules.outside.get(point.module) is head:
            rows = x.flatten(0, -2)
            is_cut = len(rows) == len(comparison.positions)
            picked = target.index if is_cut else comparison.positions[target.index]
            found.append(rows[picked[:, None], token_ids])

    replay_of(reference, failure.tensors, failure.spec, before=note).run()
    return found[0] if found else None
