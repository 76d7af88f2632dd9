"""What a sound kernel is entitled to round."""

from dataclasses import dataclass

from torch import Tensor

from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.precision import Precision


@dataclass(frozen=True)
class Arithmetic:
    precision: Precision
    rounds_inputs: bool = False  # The inputs are finer than the format that it worked in.
    output_roundings: float = 1

    @classmethod
    def of(
        cls, problem: Problem, precision: Precision, output_roundings: float = 1
    ) -> "Arithmetic":
        """That of a kernel which solves `problem` in `precision`."""
        inputs: tuple[Tensor, ...] = (problem.query, problem.key, problem.value)
        if problem.kv_scales is not None and precision.is_float8:
            # A float8 product takes the stored keys and values as they are, and scales after.
            inputs = (problem.query,)
        holds_inputs = all(precision.holds(x) for x in inputs)
        return cls(precision, rounds_inputs=not holds_inputs, output_roundings=output_roundings)
