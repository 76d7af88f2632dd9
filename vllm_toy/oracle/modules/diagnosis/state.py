"""A recurrent state that does not start from zero, or that is lost on the way."""

from collections.abc import Iterator

import torch

from vllm_toy.oracle.finding import Explanation
from vllm_toy.oracle.modules.diagnosis.isolated import Change, Isolated
from vllm_toy.oracle.modules.diagnosis.target import FailingPart, Fit, least_squares
from vllm_toy.oracle.modules.judge import MIN_GROUP

_FADED = 0.4  # The error in the last quarter of the rows, over that in the first few.
_FIRST = 3


def stale(failure: FailingPart) -> Explanation | None:
    """Suspect a state left by another request if the error fades. That state is not in the case."""
    rows = failure.errors
    if len(rows) < MIN_GROUP or rows.position[0] != 0 or not failure.wrong[:_FIRST].all():
        return None
    relative = rows.error / rows.size
    first = relative[:_FIRST].median()
    last = relative[-max(_FIRST, len(rows) // 4) :].median()
    if not last < _FADED * first:
        return None
    fading = rows.position <= rows.position[relative <= last.maximum(first / 20)][0].clamp(min=2)
    positions = rows.position[fading].float()
    line = torch.stack([torch.ones_like(positions), positions], dim=1)
    _, slope = least_squares(line, relative[fading].log2())
    if not slope < 0:
        return None
    return Explanation(
        "stale_state",
        "Likely cause: the request starts from a state that an earlier one left. The error fades "
        f"from {first:.1%} at its start to {last:.1%}, and halves every {-1 / slope:.0f} tokens.",
    )


def fits(part: Isolated) -> Iterator[Fit]:
    failure = part.failure
    start = int(failure.errors.position[failure.wrong].min())
    has_positions = any(
        isinstance(x, torch.Tensor | tuple) and x is not part.hidden
        for x in (*part.args, *part.keywords.values())
    )
    if start == 0 or has_positions:
        return
    restarted = part.all_rows(Change(hidden=part.hidden[:, start:]))
    condition = f"its state starts from zero again at position {start:,}"
    yield part.target.fit("state_lost", condition, restarted[part.picked - start])
    if start == failure.spec.prompt_length:
        # A batch of single tokens.
        alone = part.all_rows(Change(hidden=part.hidden[0, part.picked, None]))
        yield part.target.fit("state_lost", "each decode step starts from a state of zero", alone)
