"""Puts faults into words, each as firmly as the evidence allows."""

from collections.abc import Sequence

from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.finding import Explanation

_MAX_VALUES = 8


def explanations(
    faults: Sequence[Fault], where: str, tightly: bool, has_all_errors: bool
) -> list[Explanation]:
    """`faults` all explain the output `where`, the best first: within rounding if `tightly`.

    Unless `has_all_errors`, rows elsewhere are outside their budget too.
    """
    is_alone = len({fault.cause for fault in faults}) == 1
    found = []
    for fault in faults:
        if is_alone:
            opening = "Cause" if tightly and has_all_errors else "Likely cause"
        elif fault.cause == faults[0].cause:
            opening = "Possible cause"
        else:
            opening = "Or, with the same output"
        evidence = f"{opening}{where}: {fault.condition}."
        if not tightly and fault is faults[0]:
            evidence += " What error remains is of the size of coarse rounding."
        found.append(Explanation(fault.cause, evidence))
    return found


def listed_values(x: Tensor) -> str:
    """Write `x`, `[n]`, as "0.5" or "[0.5, 0.25]"."""
    words = [f"{value:.3g}" for value in x[:_MAX_VALUES].tolist()]
    if len(x) > _MAX_VALUES:
        words.append("...")
    return words[0] if len(x) == 1 else f"[{', '.join(words)}]"


def run_of_keys(first: int, end: int) -> str:
    if end <= first:
        return "no key"
    return f"key {first}" if end == first + 1 else f"keys {first}-{end - 1}"
