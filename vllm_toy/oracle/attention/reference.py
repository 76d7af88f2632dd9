"""The float64 reference."""

from typing import Any

import torch

from vllm_toy.oracle.attention.call import build_call
from vllm_toy.oracle.attention.exact.blocks import Block, collect
from vllm_toy.oracle.attention.problem import Cells
from vllm_toy.oracle.attention.spec import FORMULA_KEYWORDS, AttentionSpec
from vllm_toy.oracle.keywords import parse_keywords, refuse_unknown
from vllm_toy.oracle.tensors import from_bhld


def turn_tail(x: torch.Tensor, cos_sin: torch.Tensor, inverse: bool) -> torch.Tensor:
    """Rotate adjacent pairs of the last `R` channels of `x` by the table `[..., R]`."""
    width = cos_sin.shape[-1]
    turn = torch.complex(*cos_sin.chunk(2, dim=-1)).conj()
    tail = torch.complex(x[..., -width::2].double(), x[..., 1 - width :: 2].double())
    # Dividing undoes the inverse rotation exactly, even if the table was rounded.
    tail = tail * turn if inverse else tail / turn
    return torch.cat([x[..., :-width].double(), torch.view_as_real(tail).flatten(-2)], dim=-1)


def _output(block: Block) -> list[torch.Tensor]:
    return [block.softmax().output.masked_fill_(block.poisoned[..., None], torch.nan)]


@torch.no_grad()
def reference_attention(query: Any, key: Any, value: Any, **spec: Any) -> Any:
    """Compute attention in float64. NumPy inputs give a NumPy result.

    A query that sees no key gives zeros, and one that sees NaN or infinity gives NaN. Hidden
    keys have no effect, whatever they hold.
    """
    refuse_unknown(spec, FORMULA_KEYWORDS)
    call = build_call(query, key, value, parse_keywords(AttentionSpec, spec))
    problem = call.problem
    output = torch.zeros(problem.output_shape, dtype=torch.float64, device=problem.query.device)
    if output.numel() and problem.num_keys:
        heads, rows = torch.arange(problem.num_heads), torch.arange(problem.num_rows)
        for batch in range(len(output)):
            output[batch] = collect(problem, Cells(batch, heads, rows), _output)[0]
    if call.inverse_rope is not None:
        output = turn_tail(output, call.inverse_rope, inverse=True)
    output = from_bhld(output, call.layout)
    return output if isinstance(query, torch.Tensor) else output.numpy()
