"""Says whether two runs of one engine on the same tokens disagree grossly. It needs no torch.

Without a reference nothing tells how large rounding is, so the limits are wide, and agreement
proves nothing: both runs may be wrong alike.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Row = Mapping[int, float]  # The logprobs of the likeliest next tokens, by id.

_FLAT = 1e-3  # Rows within this of level are made of float32's steps.
_GROSS = 0.25  # The least distance that is ever gross.
_OVER_SENSITIVITY = 1.5
_MAX_LIMIT = 0.8  # Unrelated rows are 0.85 to 1 apart, so a higher limit tells nothing.
# What widens the limit. Some kernels' prefill reads keys and values before they are quantised.
_FOR_EXPERTS = 1.4
_FOR_A_FLOAT8_CACHE = 1.8
_FOR_ANOTHER_QUANTISED_CACHE = 2.8
# A tie in sharp attention or in a router moves single rows far, so only a stretch counts.
_STRETCH = 6
_STRETCH_WITH_EXPERTS = 8
_MIN_STRETCH = 4
# Another expert for one token of a short context moves every later row.
_MIN_CONTEXT_WITH_EXPERTS = 16
_MIN_POOLED_RUNS = 4
_MIN_POOLED_ROWS = 8


def is_finite(row: Row) -> bool:
    """Whether it can be a distribution. Minus infinity stands for a masked token."""
    return all(x < math.inf for x in row.values()) and any(x > -math.inf for x in row.values())


def distance(first: Row, second: Row) -> float | None:
    """Return 0 for equal rows, and 1 for rows that share no likely token. None if both are flat.

    It compares how far each token stands above the row's last, so it ignores an offset, and is the
    same for a flat generated model as for a peaked trained one.
    """
    if not (is_finite(first) and is_finite(second)):
        return math.inf
    ranked = [sorted(filter(math.isfinite, x.values()), reverse=True) for x in (first, second)]
    # A prompt's row may end with the token that came next, however unlikely that was.
    last = max(0, min(map(len, ranked)) - 2)
    ours, theirs = (
        {token: x - values[last] for token, x in row.items() if x > values[last]}
        for row, values in zip((first, second), ranked, strict=True)
    )
    size = math.hypot(*ours.values(), *theirs.values())
    apart = math.hypot(*(ours.get(x, 0.0) - theirs.get(x, 0.0) for x in ours.keys() | theirs))
    return apart / size if size > _FLAT else None


def distances(first: Mapping[int, Row], second: Mapping[int, Row]) -> dict[int, float]:
    """Compare two runs at each position that both have, in ascending order."""
    found = {x: distance(first[x], second[x]) for x in sorted(first.keys() & second.keys())}
    return {position: x for position, x in found.items() if x is not None}


@dataclass(frozen=True)
class GrossRule:
    """Decides which distances rounding cannot explain, for one model on one engine."""

    # How far one changed token moves the rows well after it. A chaotic model magnifies rounding
    # just as it does that change, which is far larger.
    sensitivity: float
    has_experts: bool
    kv_cache: str | None = None  # Its format, if it is quantised.

    @property
    def limit(self) -> float:
        width = _FOR_EXPERTS if self.has_experts else 1.0
        if self.kv_cache is not None:
            is_float8 = self.kv_cache.startswith(("float8", "fp8"))
            width = _FOR_A_FLOAT8_CACHE if is_float8 else _FOR_ANOTHER_QUANTISED_CACHE
        return width * max(_GROSS, _OVER_SENSITIVITY * self.sensitivity)

    @property
    def can_tell(self) -> bool:
        return self.limit <= _MAX_LIMIT

    def counted(self, found: Mapping[int, float]) -> dict[int, float]:
        """Keep the positions that can be evidence."""
        first = _MIN_CONTEXT_WITH_EXPERTS if self.has_experts else 0
        return {position: x for position, x in found.items() if position >= first}

    def gross(self, runs: Sequence[Mapping[int, float]]) -> list[list[int]]:
        """Return each run's positions that disagree grossly. The runs took one kind of path.

        That takes a stretch of one run, or most rows of several, which may each be short.
        """
        far = [[position for position, x in run.items() if x > self.limit] for run in runs]
        num_mostly_far = sum(2 * len(x) > len(run) for x, run in zip(far, runs, strict=True))
        is_widespread = (
            num_mostly_far >= _MIN_POOLED_RUNS
            and 2 * num_mostly_far > sum(map(bool, runs))
            and sum(map(len, far)) >= _MIN_POOLED_ROWS
        )
        return [
            x if is_widespread or self._has_a_stretch(list(run.values())) else []
            for x, run in zip(far, runs, strict=True)
        ]

    def _has_a_stretch(self, run: Sequence[float]) -> bool:
        length = _STRETCH_WITH_EXPERTS if self.has_experts else _STRETCH
        needed = max(_MIN_STRETCH, min(len(run), length if self.has_experts else length - 1))
        starts = range(max(1, len(run) - length + 1))
        return any(sum(x > self.limit for x in run[i : i + length]) >= needed for i in starts)


def sensitivity(found: Sequence[float]) -> float:
    """Sum up the distances between the controls. Without any, nothing bounds the noise."""
    return statistics.median(found) if found else math.inf
