"""Judges single tokens of a recording: those of a compiled engine, and a long prompt's sample."""

from vllm_toy.reference import attention
from vllm_toy.reference.model import ReferenceModel

_WHOLE = 2500
# Without a path, a sample says nothing of the parts with state, so it has to be worth more.
_WHOLE_WITHOUT_A_PATH = 8600


def whole_up_to(reference: ReferenceModel, has_path: bool) -> int:
    """Return the length beyond which only a sample of a prompt's rows is recorded and judged."""
    return _WHOLE if has_path and attention.fits(reference.model) else _WHOLE_WITHOUT_A_PATH
