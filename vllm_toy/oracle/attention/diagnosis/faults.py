"""A fault: the problem that a kernel may have solved instead of the right one."""

from typing import NamedTuple

from vllm_toy.oracle.attention.problem import Problem


class Fault(NamedTuple):
    cause: str
    condition: str  # Completes "matches if ...".
    problem: Problem
    # A fault that coarse rounding can mimic in one row has to be seen in several.
    min_cells: int = 1
