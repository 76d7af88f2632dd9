"""Cases by a stage's name and keywords, until every caller builds a typed one."""

from vllm_toy.oracle import op
from vllm_toy.oracle.attention.op import ATTENTION_TENSORS
from vllm_toy.oracle.keywords import keywords_of, parse_keywords
from vllm_toy.oracle.registry import op_named
from vllm_toy.oracle.rope.op import ROPE_TENSORS, rope_tensors

__all__ = ["ATTENTION_TENSORS", "LISTED_TENSORS", "ROPE_TENSORS", "Case", "rope_tensors"]

LISTED_TENSORS = ("listed_key", "listed_value", "listed_positions")


def Case(stage, tensors, spec=None, numbering=None):
    kind = op_named(stage)
    names = keywords_of(kind.spec_type)
    keywords = {name: x for name, x in tensors.items() if name in names} | (spec or {})
    own = {name: x for name, x in tensors.items() if name not in names}
    return op.Case(kind, own, parse_keywords(kind.spec_type, keywords), numbering)
