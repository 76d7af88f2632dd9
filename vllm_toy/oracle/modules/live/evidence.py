"""Which tokens are judged together: a server's latest ones, or those of a recording's requests."""

import collections
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.judge import SAMPLED, Suspects, find_suspects
from vllm_toy.oracle.modules.live.branches import BranchGains
from vllm_toy.oracle.modules.live.history import ErrorHistory
from vllm_toy.oracle.modules.live.sampled import SampledTokens
from vllm_toy.oracle.modules.replay import Replay
from vllm_toy.oracle.modules.row_errors import RowErrors
from vllm_toy.reference.noise import Roundings


class Evidence(Protocol):
    @property
    def knows_noise(self) -> bool:
        """Whether the next sample can be judged without a noisy run."""

    def judge(
        self, sampled: SampledTokens, replay: Replay, errors: RowErrors
    ) -> tuple[RowErrors, Suspects]:
        """Return the `[tokens, points]` errors with the noise that counts, and the suspects."""


class LatestTokens:
    """Judges a few new tokens together with those of earlier samples."""

    def __init__(self, roundings: Roundings) -> None:
        self._histories: dict[tuple[object, ...], ErrorHistory] = collections.defaultdict(
            lambda: ErrorHistory(roundings)
        )

    @property
    def knows_noise(self) -> bool:
        return all(history.knows_noise for history in self._histories.values())

    def judge(
        self, sampled: SampledTokens, replay: Replay, errors: RowErrors
    ) -> tuple[RowErrors, Suspects]:
        history = self._histories[tuple((x.point, x.operand) for x in replay.comparisons)]
        if replay.noisy:
            history.learn_noise(errors)
        return history.judge(errors, replay.batch.token_ids.tolist())


class WholeRequests:
    """Judges a large sample by itself, in groups of phases and requests."""

    knows_noise = False

    def __init__(self) -> None:
        self._gains: BranchGains | None = None  # Of the latest sample, which may be judged again.

    def judge(
        self, sampled: SampledTokens, replay: Replay, errors: RowErrors
    ) -> tuple[RowErrors, Suspects]:
        errors = replace(errors, request=sampled.sample.tensors[keys.REQUESTS])
        rounding = sampled.reference.roundings.of_ops
        by_point = [_suspects(errors.at(x), rounding) for x in range(errors.error.shape[1])]
        alone, together, excused = (torch.stack(x, dim=1) for x in zip(*by_point, strict=True))
        if not sampled.sample.called:
            if self._gains is None or self._gains.sampled is not sampled:
                self._gains = BranchGains(sampled)
            together = together | self._gains.suspects(errors)
        return errors, Suspects(alone, together, excused)


def _suspects(errors: RowErrors, rounding: float) -> list[Tensor]:
    """Return the masks of `Suspects` at one point, where some rows may not be judged."""
    is_judged = ~errors.error.isnan()
    masks = [torch.zeros_like(is_judged) for _ in Suspects._fields]
    if is_judged.any():
        found = find_suspects(errors.judged(), SAMPLED, rounding)
        for mask, flags in zip(masks, found, strict=True):
            mask[is_judged] = flags
    return masks
