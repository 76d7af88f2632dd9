"""Signs that a model is broken although its kernel is right."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact import Chunk, Softmax
from vllm_toy.oracle.attention.problem import Problem, indexable
from vllm_toy.oracle.finding import HEALTH

# The quietest layers of trained models have a root mean square of a few hundredths.
DEAD_RMS = 3e-3
MANY_ZEROS = 0.4
# Keys times the sum of squared weights: 1 when even, and 1.02 at a logit spread of 0.14.
_UNIFORM = 1.02
_OVERFLOW = torch.finfo(torch.float16).max / 2
_HEALTH_ROWS = 256
# A single row raises these flags. The others describe all rows.
_OF_ANY_ROW = ("non_finite_input", "empty_rows", "overflow_risk")


class HealthMonitor:
    """Collects the flags of `finding.HEALTH` over the chunks of one scan."""

    def __init__(self, problem: Problem, works_in_float16: bool) -> None:
        self._problem = problem
        self._logit_limit = _OVERFLOW
        if works_in_float16 and not problem.softcap:
            # Kernels that multiply before scaling overflow first.
            self._logit_limit *= min(1, abs(problem.scale))
        self._seen_keys = torch.zeros(problem.batch_size, problem.num_keys, dtype=torch.bool)
        self._flags: set[str] = set()
        self._unevenness = 0.0

    def observe(self, chunk: Chunk, softmax: Softmax, weight_squares: Tensor) -> None:
        """Note a chunk's flags. `weight_squares`, `[h, r]`, sums each row's squared weights."""
        seen = True if chunk.hidden is None else ~chunk.hidden.all(1).all(0).cpu()
        self._seen_keys[chunk.cells.batch, chunk.keys] |= seen
        if chunk.sees_non_finite.any():
            self._flags.add("non_finite_input")
        if (chunk.num_visible == 0).any():
            self._flags.add("empty_rows")
        if (softmax.top_logit.abs() > self._logit_limit).any():
            self._flags.add("overflow_risk")
        self._unevenness = max(self._unevenness, _unevenness(chunk, softmax, weight_squares))

    def flags(self) -> tuple[str, ...]:
        problem = self._problem
        flags = set(self._flags)
        if 0 < self._unevenness < _UNIFORM:
            flags.add("uniform_attention")
        every_query = torch.ones(problem.batch_size, problem.num_rows, dtype=torch.bool)
        flags |= _input_flags("query", problem.query, every_query)
        # Hidden keys are often zero padding or garbage, and say nothing about the model.
        flags |= _input_flags("key", problem.key, self._seen_keys)
        flags |= _input_flags("value", problem.value, self._seen_keys)
        return tuple(flag for flag in HEALTH if flag in flags)


def merged_flags(
    every: Sequence[tuple[str, ...]], with_several_keys: Sequence[tuple[str, ...]]
) -> tuple[str, ...]:
    """A packed or paged call's flags, from those of its sequences."""
    in_any = {flag for flags in every for flag in flags if flag in _OF_ANY_ROW}
    in_all = set(HEALTH).intersection(*(with_several_keys or every))
    return tuple(flag for flag in HEALTH if flag in in_any | in_all)


def _unevenness(chunk: Chunk, softmax: Softmax, weight_squares: Tensor) -> float:
    """How uneven the chunk's least even row is, or 0 if no row sees several keys."""
    if chunk.sinks is not None:
        share_of_keys = -(chunk.sinks - softmax.log_sum).expm1()
        weight_squares = weight_squares / share_of_keys.square()
    has_choice = chunk.checkable & (chunk.num_visible > 1)
    by_row = (weight_squares * chunk.num_visible).where(has_choice, 0)
    return float(by_row.nan_to_num_(0).max())


def _input_flags(name: str, x: Tensor, used: Tensor) -> set[str]:
    """Flags for `x`, `[B, H, n, D]`, from a sample of the positions that are `used`, `[B, n]`."""
    picks = used.nonzero()
    if not len(picks):
        return set()
    step = max(1, len(picks) // _HEALTH_ROWS)
    batches, positions = picks[::step].unbind(dim=1)
    sample = indexable(x)[batches, :, positions].double()  # [sample, H, D]

    flags = set()
    rms_by_head = sample.square().mean(dim=(0, 2)).sqrt()
    if rms_by_head.max() < DEAD_RMS:
        flags.add(f"dead_{name}")
    if (sample == 0).double().mean() >= MANY_ZEROS:
        flags.add("many_zeros")
    return flags
