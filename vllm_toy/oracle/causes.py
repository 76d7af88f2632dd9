"""The causes that a finding can name, and how a fault that matches an output is worded.

docs/findings.md describes each cause. This module imports no torch.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from vllm_toy.oracle.finding import Explanation

Computation = TypeVar("Computation")

# The causes that only the check of a model's part can give.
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
    "false_hit",
)

# The causes that only the check of the sampler can give.
SAMPLER_CAUSES = (
    "sampling",
    "always_likeliest",
    "temperature",
    "truncation",
    "penalty",
    "logit_bias",
    "token_mask",
    "other_settings",
    "shared_noise",
    "seed_ignored",
    "draft_acceptance",
    "stop",
    "logprobs",
)

# Those of the tokenizer and the detokenizer.
TEXT_CAUSES = (
    "double_bos",
    "special_tokens",
    "chat_template",
    "tokenization",
    "stop_cut",
    "split_character",
    "whitespace",
    "logprob_text",
)

# Those of `preprocessing`.
MEDIA_CAUSES = (
    "orientation",
    "background",
    "channel_order",
    "normalisation",
    "resizing",
    "media_size",
    "media_timing",
    "media_order",
    "options_ignored",
    "stale_cache",
    "placeholders",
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
    "inconsistent",
    "unexplained",
    *PART_CAUSES,
    *TEXT_CAUSES,
    *MEDIA_CAUSES,
    *SAMPLER_CAUSES,
)


class Fault(NamedTuple, Generic[Computation]):
    """A candidate bug: what a kernel may have computed in place of the right thing."""

    cause: str
    condition: str  # Completes "Cause: ...".
    problem: Computation  # An attention `Problem`, or a `Rotation`.
    # In how many (head, row) cells it must show, since coarse rounding can mimic it in fewer.
    # None if no number is enough, because a search picked it from very many faults.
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
