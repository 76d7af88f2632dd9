"""Cases by a stage's name and keywords, until every caller builds a typed one."""

from vllm_toy.oracle import op
from vllm_toy.oracle.attention.op import ATTENTION_TENSORS
from vllm_toy.oracle.keywords import as_keywords, keywords_of, parse_keywords
from vllm_toy.oracle.registry import op_named
from vllm_toy.oracle.rope.op import ROPE_TENSORS, rope_tensors

__all__ = ["ATTENTION_TENSORS", "LISTED_TENSORS", "ROPE_TENSORS", "Case", "rope_tensors"]

LISTED_TENSORS = ("listed_key", "listed_value", "listed_positions")


class Case(op.Case):
    def __init__(self, op, tensors, spec=None, numbering=None):
        kind = op_named(op) if isinstance(op, str) else op
        names = keywords_of(kind.spec_type)
        scalars = as_keywords(spec) if isinstance(spec, kind.spec_type) else spec or {}
        keywords = {name: x for name, x in tensors.items() if name in names} | scalars
        own = {name: x for name, x in tensors.items() if name not in names}
        super().__init__(kind, own, parse_keywords(kind.spec_type, keywords), numbering)

    check = op.Case.judge

    @property
    def stage(self):
        return self.op.name
