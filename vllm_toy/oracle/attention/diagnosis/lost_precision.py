"""For errors inside the coarse budget: names the shortcut that lost precision."""

from typing import NamedTuple

from vllm_toy.oracle.attention.comparison.cells import CellComparison
from vllm_toy.oracle.attention.comparison.errors import distance, squared_error
from vllm_toy.oracle.attention.rounding.emulation import Shortcut, shortcut_output
from vllm_toy.oracle.finding import Explanation

# By how much a shortcut that the kernel takes may raise the squared error of the right cells.
_MAX_WORSENING = 1.5
_KEEP_LOGITS = "Keep the product of Q and K in float32, and scale it there."
_SOFTMAX_ADVICE = (
    "The error is of the size that rounded softmax statistics, truncation or a long "
    "running sum give. Keep the maximum, the sum and the accumulator in float32, add up "
    "in blocks, and round to nearest."
)


class ShortcutMatch(NamedTuple):
    explanation: Explanation
    is_exact: bool  # Emulating the shortcut gives the output within rounding.


def match_shortcut(probe: CellComparison) -> ShortcutMatch:
    failing = probe.beyond_tight
    budget = probe.tight[failing]
    errors = {}
    for shortcut in Shortcut:
        emulated = shortcut_output(probe.problem, probe.cells, probe.precision, shortcut)
        errors[shortcut] = distance(probe.output, emulated)
    best = min(Shortcut, key=lambda shortcut: squared_error(errors[shortcut][failing], budget))
    left = errors[best]

    if squared_error(left[failing], budget) < squared_error(probe.error[failing], budget) / 2:
        # The kernel's float32 products differ from ours enough to flip a rare rounding.
        is_exact = bool((left[failing] <= budget).double().mean() >= 0.95)
        # A few wrong cells can match by chance, but then the shortcut spoils the others.
        rest = probe.checkable & ~failing
        emulated_error, plain_error = (
            squared_error(error[rest], probe.tight[rest]) for error in (left, probe.error)
        )
        is_exact &= emulated_error <= _MAX_WORSENING * plain_error
        opening = "Cause" if is_exact else "Cause of most of the error"
        evidence = f"{opening}: {best.describe(probe.precision)}. {_KEEP_LOGITS}"
        return ShortcutMatch(Explanation("logits_low_precision", evidence), is_exact)
    if (probe.coarse_error <= probe.tight + probe.coarse_terms.totals).all():
        return ShortcutMatch(Explanation("softmax_low_precision", _SOFTMAX_ADVICE), is_exact=False)
    dtype = probe.precision.result.name
    evidence = f"The error is of the size that logits in {dtype} give. {_KEEP_LOGITS}"
    return ShortcutMatch(Explanation("logits_low_precision", evidence), is_exact=False)
