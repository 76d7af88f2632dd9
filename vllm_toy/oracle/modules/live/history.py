"""What the latest sampled tokens showed: their errors, and the noise that is typical.

Only a fixed number of tokens count, and every test asks for a size. So the bias that rounding
has cannot become significant, however long a server runs.
"""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.modules.judge import LIVE, Suspects, find_suspects
from vllm_toy.oracle.modules.row_errors import RowErrors, median
from vllm_toy.reference.noise import Roundings, least_noise

_REMEMBERED = max(LIVE.latest)
_TOKENS_FOR_NOISE = 8
_GAIN_IN_NOISE = 0.5  # A gain must be this share of the typical noise; with float8, all of it.


class ErrorHistory:
    """The history of one list of points. Errors are `[tokens, points]`."""

    def __init__(self, roundings: Roundings) -> None:
        self._roundings = roundings
        self._noises: list[Tensor] = []  # For each token, relative to its rows' sizes.
        self._typical: Tensor | None = None
        self._latest: RowErrors | None = None
        self._keys: list[tuple[bool, int]] = []  # Of those rows: the phase and the token's id.

    @property
    def knows_noise(self) -> bool:
        return len(self._noises) >= _TOKENS_FOR_NOISE

    def learn_noise(self, errors: RowErrors) -> None:
        """Take in the noise of a pass that had noisy runs."""
        self._noises = [*self._noises, *errors.relative_noise()][-_REMEMBERED:]
        self._typical = median(torch.stack(self._noises)).nan_to_num(0.0)

    def judge(self, errors: RowErrors, token_ids: list[int]) -> tuple[RowErrors, Suspects]:
        """Judge new tokens together with the latest ones, and give their errors the known noise.

        A token that is judged again replaces itself.
        """
        rounding = self._roundings.of_ops
        typical = least_noise(rounding, torch.ones(errors.error.shape[1]))
        if self._typical is not None:
            typical = typical.maximum(self._typical)
        errors = replace(errors, known_noise=typical)
        latest = self._remember(errors, token_ids)
        least_gain = typical * (1.0 if self._roundings.has_float8 else _GAIN_IN_NOISE)
        # No token counts twice, so the gains' own scatter is the whole of their uncertainty.
        no_noise = torch.zeros_like(latest.gain)
        pool = replace(latest, gain_noise=no_noise, gain_floor=no_noise + least_gain)
        return errors, find_suspects(errors, LIVE, rounding, pool)

    def _remember(self, errors: RowErrors, token_ids: list[int]) -> RowErrors:
        """Keep one row for each id in each phase, since a token repeats its rounding errors."""
        keys = [*self._keys, *zip(errors.is_decode.tolist(), token_ids, strict=True)]
        places = sorted({key: place for place, key in enumerate(keys)}.values())
        by_phase = ([x for x in places if keys[x][0] == phase] for phase in (False, True))
        kept = [place for phase in by_phase for place in phase[-_REMEMBERED:]]
        joined = errors if self._latest is None else RowErrors.joined([self._latest, errors])
        self._keys = [keys[place] for place in kept]
        self._latest = joined[torch.tensor(kept)]
        return self._latest
