"""The pass rules of other projects.

Each takes the output, a float64 reference, and plain attention in the output's dtype.
"""

from torch import Tensor, allclose, testing


def _three_way(output: Tensor, reference: Tensor, plain: Tensor) -> bool:
    error = output - reference
    baseline = plain - reference
    largest_is_close = error.abs().max() < 1.5 * baseline.abs().max()
    return bool(largest_is_close and error.norm() < 1.5 * baseline.norm())


def _flash_attention(output: Tensor, reference: Tensor, plain: Tensor) -> bool:
    return bool((output - reference).abs().max() <= 2 * (plain - reference).abs().max() + 1e-5)


def _vllm(output: Tensor, reference: Tensor, plain: Tensor) -> bool:
    return allclose(output, plain, atol=1.5e-2, rtol=1e-2)


def _assert_close(output: Tensor, reference: Tensor, plain: Tensor) -> bool:
    try:
        testing.assert_close(output, reference.to(output.dtype))
    except AssertionError:
        return False
    return True


def _sglang(output: Tensor, reference: Tensor, plain: Tensor) -> bool:
    output = output.double()
    return bool(1 - 2 * (output * reference).sum() / (output**2 + reference**2).sum() <= 1e-3)


RULES = {
    "vllm-neuron three-way": _three_way,
    "FlashAttention tests": _flash_attention,
    "vLLM kernel tests": _vllm,
    "torch assert_close": _assert_close,
    "SGLang comparator": _sglang,
}
