"""What the latest sampled tokens showed: their errors, and the noise that is typical.

Only a fixed number of tokens count, and every test asks for a size. So the bias that rounding
has cannot become significant, however long a server runs.

Small errors need many different tokens. A model that repeats itself supplies few, so repeats of a
token count too, under wider limits: they rule out chance, but share that token's own bias.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.modules.judge import LIVE, MIN_GROUP, Suspects, find_suspects
from vllm_toy.oracle.modules.row_errors import RowErrors, median
from vllm_toy.reference.noise import Roundings, least_noise

_REMEMBERED = max(LIVE.latest)
_TOKENS_FOR_NOISE = 8
_GAIN_IN_NOISE = 0.5  # A gain must be this share of the typical noise; with float8, all of it.
# The limits for repeats, in multiples of the noise.
_REPEATED_ERROR = 5.0
_REPEATED_GAIN = 2.0
_REPEATED_GAIN_IN_ITS_NOISE = 6.0  # Of the noise along the row, which can be most of the noise.


class _LatestRows:
    """The latest `size` rows of each phase, oldest first, and only one for each key."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._rows: RowErrors | None = None
        self._keys: list[tuple[bool, Hashable]] = []

    def add(self, errors: RowErrors, new_keys: Iterable[Hashable]) -> RowErrors:
        keys = [*self._keys, *zip(errors.is_decode.tolist(), new_keys, strict=True)]
        places = sorted({key: place for place, key in enumerate(keys)}.values())
        by_phase = ([x for x in places if keys[x][0] == phase] for phase in (False, True))
        kept = [place for phase in by_phase for place in phase[-self._size :]]
        joined = errors if self._rows is None else RowErrors.joined([self._rows, errors])
        self._keys = [keys[place] for place in kept]
        self._rows = joined[torch.tensor(kept)]
        return self._rows


class ErrorHistory:
    """The history of one list of points. Errors are `[tokens, points]`."""

    def __init__(self, roundings: Roundings) -> None:
        self._roundings = roundings
        self._noises: list[Tensor] = []  # For each token, relative to its rows' sizes.
        self._typical: Tensor | None = None
        self._different = _LatestRows(_REMEMBERED)  # One row for each token id.
        self._with_repeats = _LatestRows(MIN_GROUP)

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
        latest = self._different.add(errors, token_ids)
        least_gain = typical * (1.0 if self._roundings.has_float8 else _GAIN_IN_NOISE)
        # No token counts twice, so the gains' own scatter is the whole of their uncertainty.
        no_noise = torch.zeros_like(latest.gain)
        pool = replace(latest, gain_noise=no_noise, gain_floor=no_noise + least_gain)
        suspects = find_suspects(errors, LIVE, rounding, pool)

        with_repeats = self._with_repeats.add(errors, _fingerprints(errors, token_ids))
        together = suspects.together | _wrong_in_repeats(errors, with_repeats)
        return errors, suspects._replace(together=together)


def _fingerprints(errors: RowErrors, token_ids: list[int]) -> list[tuple[int, str]]:
    """Return keys that match if a token came in the same context, and so with the same errors."""
    typical_errors = median(errors.relative_error().T).tolist()
    return [(token, f"{x:.3g}") for token, x in zip(token_ids, typical_errors, strict=True)]


def _wrong_in_repeats(errors: RowErrors, latest: RowErrors) -> Tensor:
    """Mask the new rows at the points where both they and the `latest` rows are clearly off."""
    is_wrong = torch.zeros_like(errors.is_tied)
    for is_decode in errors.is_decode.unique():
        is_new = errors.is_decode == is_decode
        evidence = latest[latest.is_decode == is_decode]
        is_enough = (~evidence.error.isnan()).sum(dim=0) >= MIN_GROUP
        is_off = is_enough & _is_clearly_off(evidence) & _is_clearly_off(errors[is_new])
        is_wrong |= is_new[:, None] & is_off & ~errors.error.isnan()
    return is_wrong


def _is_clearly_off(rows: RowErrors) -> Tensor:
    """Return for each point whether the median row is over the limits for repeats."""
    ratio = median(rows.unexplained / rows.budget())
    least_gain = torch.maximum(
        _REPEATED_GAIN * median(rows.budget() / rows.size),
        _REPEATED_GAIN_IN_ITS_NOISE * median(rows.gain_noise),
    )
    has_gain = (median(rows.gain).abs() > least_gain) & (ratio > _REPEATED_GAIN)
    return has_gain | (ratio > _REPEATED_ERROR)
