"""For errors inside the coarse budget: are they really coarse rounding, and of what?"""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.comparison.cells import Comparison, distance
from vllm_toy.oracle.attention.diagnosis.causes import Explanation, energy
from vllm_toy.oracle.attention.rounding import emulation

_MIN_PEERS = 16
# Ten medians of a normal error's size are 6.7 standard deviations.
_PEER_MARGIN = 10
_KEEP_LOGITS = "Keep the product of Q and K in float32, and scale it there."


def isolated(probe: Comparison) -> Tensor:
    """Cells, `[h, r]`, whose error dwarfs that of rows which are as exposed to coarse rounding.

    A kernel does the same arithmetic on every row, so coarseness cannot single one out.
    """
    logits, operands, totals, log_gain = probe.exposure
    size = vector_norm(probe.expected, dim=-1)
    exposures = (
        torch.stack([logits, operands, totals, log_gain * size], dim=-1) / probe.tight[..., None]
    )
    ratio = probe.error / probe.tight
    # Elsewhere the formulas are upper bounds, not estimates, and rows cannot be compared.
    comparable = probe.checkable & (probe.num_visible > 1) & (logits.hypot(operands) < size / 2)
    result = torch.zeros_like(comparable)
    suspects = (ratio * comparable).flatten().topk(min(32, ratio.numel())).indices
    for cell in zip(*torch.unravel_index(suspects, ratio.shape), strict=True):
        peers = ratio[comparable & (exposures >= 0.8 * exposures[cell]).all(dim=-1)]
        if comparable[cell] and len(peers) > _MIN_PEERS:
            result[cell] = ratio[cell] > max(1.25, _PEER_MARGIN * float(peers.median()))
    if result.any():  # Errors that add up can single a row out after all.
        result &= probe.emulated_coarse_error < probe.coarse
        result &= probe.error > 1.25 * probe.tight_with_emulation
    return result


def match_shortcut(probe: Comparison) -> tuple[Explanation, bool]:
    """Name the shortcut that lost precision, and say whether emulating it matched exactly."""
    precision = probe.arithmetic.precision.result
    outputs = probe.collect(
        lambda block: (
            block.softmax(emulation.rounded_logits(block, precision, where)).output
            for where in emulation.SHORTCUTS
        )
    )
    offending = probe.error > probe.tight
    budget = probe.tight[offending]
    errors = [distance(probe.output, output)[offending] for output in outputs]
    error, shortcut = min(
        zip(errors, emulation.SHORTCUTS.values(), strict=True),
        key=lambda pair: energy(pair[0], budget),
    )
    shortcut = shortcut.format(dtype=precision.name)
    if energy(error, budget) < energy(probe.error[offending], budget) / 2:
        # The kernel's float32 products differ from ours enough to flip a rare rounding.
        exact = bool((error <= budget).double().mean() >= 0.95)
        opening = "Matches within rounding" if exact else "Most of the error goes away"
        return Explanation(
            "logits_low_precision", f"{opening} if {shortcut}. {_KEEP_LOGITS}"
        ), exact
    if (probe.coarse_error <= probe.tight + probe.exposure.totals).all():
        advice = (
            "The error is of the size that rounded softmax statistics, truncation or a long "
            "running sum give. Keep the maximum, the sum and the accumulator in float32, add up "
            "in blocks, and round to nearest."
        )
        return Explanation("softmax_low_precision", advice), False
    advice = f"The error is of the size that logits in {precision.name} give. {_KEEP_LOGITS}"
    return Explanation("logits_low_precision", advice), False
