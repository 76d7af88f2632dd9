"""What can be recomputed from a stored RoPE case."""

from torch import Tensor

from vllm_toy.oracle.op import Case
from vllm_toy.oracle.precision import working_precision
from vllm_toy.oracle.rope.comparison import RopeComparison, allow_constant_shift, side_by_side
from vllm_toy.oracle.rope.exact import rotation_of
from vllm_toy.oracle.rope.op import ROPE_TENSORS
from vllm_toy.oracle.rope.spec import RopeSpec


def ratios_by_head(case: Case[RopeSpec]) -> Tensor:
    """`[query heads, rows]`: each row's error over its budget."""
    query, key, rotated_query, rotated_key = case.pick(*ROPE_TENSORS)
    num_rows, num_heads, head_size = query.shape[-3:]
    comparison = RopeComparison(
        rotation_of(case.spec, num_rows, head_size),
        side_by_side(query, key),
        side_by_side(rotated_query, rotated_key),
        num_heads,
        working_precision(case.spec.dtype, (query, key, rotated_query, rotated_key)),
    )
    return allow_constant_shift(comparison).ratio_by_head.amax(dim=0)
