"""The names of the causes that a finding can give. docs/findings.md describes each."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from vllm_toy.oracle.finding import Explanation

Computation = TypeVar("Computation")

# Those that only a whole part of a model can have. docs/findings.md describes each.
PART_CAUSES = (
    "zeros",
    "gain",
    "offset",
    "activation",
    "swapped_shards",
    "weights_not_loaded",
    "coarser_dtype",
    "routing",
    "stale_state",
    "state_lost",
    "sampling",
)

CAUSES = (
    "mask_dropped",
    "mask_inverted",
    "mask_added_as_number",
    "causal_dropped",
    "causal_spurious",
    "causal_misaligned",
    "window_dropped",
    "window_off_by_one",
    "scale",
    "softcap_dropped",
    "softcap_wrong",
    "sinks_dropped",
    "alibi_dropped",
    "score_mod_dropped",
    "sinks_wrong",
    "alibi_wrong",
    "split_merge",
    "gqa_order",
    "lse_wrong",
    "output_unwritten",
    "non_finite",
    "layout",
    "logits_low_precision",
    "softmax_low_precision",
    "rope_scaling",
    "rope_pairing",
    "rope_grid",
    "rope_missing",
    "rope_low_precision",
    "kv_history",
    "kv_quantised",
    "kv_scale",
    "wrong_keys",
    "wrong_slot",
    "tokens_dropped",
    "unexplained",
    *PART_CAUSES,
)


class Fault(NamedTuple, Generic[Computation]):
    cause: str
    condition: str  # Completes "Cause: ...".
    problem: Computation
    # A fault that coarse rounding can mimic in one row has to be seen in several. None if no
    # number of rows will do, because the fault was picked from very many.
    min_cells: int | None = 1
    # The more values were fitted to the output, the less it means that the fault matches.
    num_fitted: int = 0

    @property
    def is_simple(self) -> bool:
        return self.num_fitted <= 2


def explanations(
    found: Sequence[Fault | Explanation],
    where: str = "",
    tightly: bool = True,
    has_all_errors: bool = True,
) -> list[Explanation]:
    """Word the faults that match an output, best first, each as firmly as the evidence allows.

    `where` names the rows that they match, as in " in head 3", and `has_all_errors` says that no
    other row failed. They match within the tight budget if `tightly`, and otherwise within the
    coarse one. An `Explanation` among them keeps its own words.
    """
    is_alone = len({fault.cause for fault in found}) == 1
    worded = []
    for fault in found:
        if isinstance(fault, Explanation):
            worded.append(fault)
            continue
        if is_alone:
            opening = "Cause" if tightly and has_all_errors else "Likely cause"
        elif fault.cause == found[0].cause:
            opening = "Possible cause"
        else:
            opening = "Or, with the same output"
        evidence = f"{opening}{where}: {fault.condition}."
        if not tightly and fault is found[0]:
            evidence += " What error remains is of the size of coarse rounding."
        worded.append(Explanation(fault.cause, evidence))
    return worded
