"""The wheel's compiled kernels that small dense models need, in torch and under their own names.

Each takes the arguments of the wheel's schema. Any other kernel raises NotImplementedError.
"""

import functools
import warnings

import torch
from torch.nn import functional

_LIBRARIES = {
    name: torch.library.Library(name, "IMPL") for name in ("_C", "_C_cache_ops", "_C_cuda_utils")
}
_FLOAT8 = torch.float8_e4m3fn

_gelu_tanh = functools.partial(functional.gelu, approximate="tanh")


def _plain(activation):
    def kernel(out, x):
        out.copy_(activation(x))

    return kernel


def _gated(activation):
    def kernel(out, x):
        gate, up = x.chunk(2, dim=-1)
        out.copy_(activation(gate) * up)

    return kernel


def _rms_norm(out, x, weight, epsilon):
    weight = None if weight is None else weight.float()
    out.copy_(functional.rms_norm(x.float(), x.shape[-1:], weight, epsilon))


def _fused_add_rms_norm(x, residual, weight, epsilon):
    residual.add_(x)
    _rms_norm(x, residual, weight, epsilon)


def _rotate(x, cos_sin, head_size, is_neox):
    """In place. `x` is `[tokens, heads * head_size]` or `[tokens, heads, head_size]`."""
    cos, sin = cos_sin[:, None].float().chunk(2, dim=-1)
    rotated = x.view(len(cos_sin), -1, head_size)[..., : cos_sin.shape[-1]]
    if is_neox:
        first, second = rotated.chunk(2, dim=-1)
    else:
        first, second = rotated[..., 0::2], rotated[..., 1::2]
    new_first = first * cos - second * sin
    second.copy_(second * cos + first * sin)
    first.copy_(new_first)


def _rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    cos_sin = cos_sin_cache[positions.flatten()]
    _rotate(query, cos_sin, head_size, is_neox)
    if key is not None:
        _rotate(key, cos_sin, head_size, is_neox)


def _static_scaled_fp8_quant(out, x, scale, group_shape=None):
    """`x` is `[tokens, channels]`, and `scale` has one value, or one for each run of channels."""
    if group_shape is not None and group_shape[0] != -1:
        raise NotImplementedError("The CUDA bed has no static float8 scales by token.")
    by_channel = scale.flatten().repeat_interleave(x.shape[-1] // scale.numel())
    largest = torch.finfo(_FLOAT8).max
    out[: len(x)] = (x.float() / by_channel).clamp(-largest, largest).to(_FLOAT8)


def _reshape_and_cache_flash(key, value, key_cache, value_cache, slots, cache_dtype, *scales):
    """The caches are `[blocks, block_size, heads, head_size]`. A slot of -1 marks padding."""
    if cache_dtype.startswith("fp8"):
        raise NotImplementedError("On the CUDA bed, only TRITON_ATTN writes a float8 cache.")
    tokens = (slots >= 0).nonzero().flatten()
    block_size = key_cache.shape[1]
    places = (slots[tokens] // block_size, slots[tokens] % block_size)
    key_cache[places] = key[tokens]
    value_cache[places] = value[tokens]


def _shared_memory(device_index):
    return torch.cuda.get_device_properties(device_index).shared_memory_per_block_optin


_KERNELS = {
    "_C": {
        "silu_and_mul": _gated(functional.silu),
        "gelu_and_mul": _gated(functional.gelu),
        "gelu_tanh_and_mul": _gated(_gelu_tanh),
        "gelu_tanh": _plain(_gelu_tanh),
        "gelu_new": _plain(_gelu_tanh),
        "gelu_fast": _plain(_gelu_tanh),
        "rms_norm": _rms_norm,
        "fused_add_rms_norm": _fused_add_rms_norm,
        "rotary_embedding": _rotary_embedding,
        "static_scaled_fp8_quant": _static_scaled_fp8_quant,
        "get_cuda_view_from_cpu_tensor": torch.Tensor.detach,
        "weak_ref_tensor": torch.Tensor.detach,
    },
    "_C_cache_ops": {"reshape_and_cache_flash": _reshape_and_cache_flash},
}


def install() -> None:
    with warnings.catch_warnings():
        # The wheel has a CPU kernel of its own for the view of pinned memory.
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for namespace, kernels in _KERNELS.items():
            for name, kernel in kernels.items():
                _LIBRARIES[namespace].impl(name, kernel, "CPU")
        # It takes no tensor to dispatch on, and the wheel's ends the process without a driver.
        query = "get_max_shared_memory_per_block_device_attribute"
        _LIBRARIES["_C_cuda_utils"].impl(query, _shared_memory, "CompositeExplicitAutograd")
