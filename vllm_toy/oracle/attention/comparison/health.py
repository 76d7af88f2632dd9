"""Signs that a model is broken although its kernel is right."""

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact.blocks import Block, Softmax
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.finding import HEALTH

# The quietest layers of trained models have a root mean square of a few hundredths.
DEAD_RMS = 3e-3
MANY_ZEROS = 0.4
# Keys times the sum of squared weights: 1 when even, and 1.02 at a logit spread of 0.14.
_UNIFORM = 1.02
_OVERFLOW = torch.finfo(torch.float16).max / 2
_SAMPLE_ROWS = 256


class HealthMonitor:
    """Watches the blocks of one check go by."""

    def __init__(self, problem: Problem, works_in_float16: bool) -> None:
        self._problem = problem
        # In float16, kernels that multiply before scaling overflow first.
        unscaled = works_in_float16 and not problem.softcap
        self._logit_limit = _OVERFLOW * (min(1, abs(problem.scale)) if unscaled else 1)
        self._seen = torch.zeros(len(problem.query), problem.num_keys, dtype=torch.bool)
        self._flags: set[str] = set()
        self._unevenness = 0.0

    def observe(self, batch: int, block: Block, softmax: Softmax, square_sum: Tensor) -> None:
        hidden = block.hidden
        self._seen[batch, block.keys] |= True if hidden is None else ~hidden.all(1).all(0).cpu()
        if block.poisoned.any():
            self._flags.add("non_finite_input")
        if (block.num_visible == 0).any():
            self._flags.add("empty_rows")
        if (softmax.top_logit.abs() > self._logit_limit).any():
            self._flags.add("overflow_risk")
        if block.sinks is not None:
            square_sum = square_sum / (block.sinks - softmax.log_sum).expm1().square()
        has_choice = block.checkable & (block.num_visible > 1)
        unevenness = (square_sum * block.num_visible).where(has_choice, 0).nan_to_num_(0)
        self._unevenness = max(self._unevenness, float(unevenness.max()))

    def flags(self) -> tuple[str, ...]:
        problem, flags = self._problem, set(self._flags)
        if 0 < self._unevenness < _UNIFORM:
            flags.add("uniform_attention")
        every_query = torch.ones(len(problem.query), problem.num_rows, dtype=torch.bool)
        for name, used in (("query", every_query), ("key", self._seen), ("value", self._seen)):
            # Hidden keys are often zero padding or garbage, and say nothing about the model.
            picks = used.nonzero()
            picks = picks[:: max(1, len(picks) // _SAMPLE_ROWS)]
            x = getattr(problem, name)
            sample = (x.half() if x.element_size() == 1 else x)[
                picks[:, 0], :, picks[:, 1]
            ].double()
            if len(sample) and sample.square().mean(dim=(0, 2)).sqrt().max() < DEAD_RMS:
                flags.add(f"dead_{name}")
            if len(sample) and (sample == 0).double().mean() >= MANY_ZEROS:
                flags.add("many_zeros")
        return tuple(flag for flag in HEALTH if flag in flags)
