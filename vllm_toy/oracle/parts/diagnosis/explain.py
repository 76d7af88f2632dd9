"""Tries each kind of fault on a wrong part."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Explanation
from vllm_toy.oracle.parts.diagnosis.failure import Failure
from vllm_toy.oracle.parts.rows import is_pure_gain


class Explained(NamedTuple):
    explanations: Sequence[Explanation]  # Best first.
    ranks: tuple[int, ...] = ()  # If the fault lies in the shares of only these.


def explain(failure: Failure) -> Explained:
    rows = failure.rows[failure.wrong]
    if is_pure_gain(rows, failure.reference.roundings.of_ops):
        gain = 1 + float(rows.gain.median())
        return Explained([Explanation("gain", f"Its output is {gain:.4g} times the right one.")])
    return Explained([NO_KNOWN_FAULT])
