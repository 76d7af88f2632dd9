"""The float64 reference, as users call it."""

from typing import overload

import numpy as np
import torch
from torch import Tensor

from vllm_toy.oracle.attention.call import AttentionCall, build_call
from vllm_toy.oracle.attention.exact.intermediates import exact_output
from vllm_toy.oracle.attention.exact.inverse_rope import apply_inverse_rope
from vllm_toy.oracle.attention.sequences import RaggedCall, build_ragged_call
from vllm_toy.oracle.attention.spec import FORMULA_KEYWORDS, OTHER_NAMES, AttentionSpec
from vllm_toy.oracle.keywords import parse_keywords, refuse_unknown
from vllm_toy.oracle.tensors import from_bhld


@overload
def reference_attention(query: Tensor, key: object, value: object, **spec: object) -> Tensor: ...


@overload
def reference_attention(
    query: np.ndarray, key: object, value: object, **spec: object
) -> np.ndarray: ...


@torch.no_grad()
def reference_attention(
    query: object, key: object, value: object, **spec: object
) -> Tensor | np.ndarray:
    """Compute attention in float64. NumPy inputs give a NumPy result.

    A query that sees no key gives zeros, and one that sees NaN or infinity gives NaN. Hidden
    keys have no effect, whatever they hold.
    """
    refuse_unknown(spec, FORMULA_KEYWORDS, OTHER_NAMES)
    parsed = parse_keywords(AttentionSpec, spec)
    if parsed.is_ragged:
        output = _of_sequences(build_ragged_call(query, key, value, parsed))
    else:
        output = _of_call(build_call(query, key, value, parsed))
    return output if isinstance(query, Tensor) else output.numpy()


def _of_sequences(ragged: RaggedCall) -> Tensor:
    output = torch.zeros(ragged.output_shape, dtype=torch.float64, device=ragged.query.device)
    for sequence in ragged.sequences(torch.arange(output.shape[2])):
        sequence.place.of(output).copy_(_of_call(sequence.call))
    return from_bhld(output, ragged.layout)


def _of_call(call: AttentionCall) -> Tensor:
    problem = call.problem
    output = torch.zeros(problem.output_shape, dtype=torch.float64, device=problem.device)
    if output.numel() and problem.num_keys:
        for batch in range(problem.batch_size):
            output[batch] = exact_output(problem, problem.cells(batch))
    if call.inverse_rope is not None:
        output = apply_inverse_rope(output, call.inverse_rope)
    return from_bhld(output, call.layout)
