"""The two kernels, as strict as the oldest and the newest known release together.

Only on the bed's device, whose release is known, does FusedSDPA take more than eight arguments.
"""

import enum

import torch
import torch.nn.functional as F

NAN_FROM_BYTES = 2**31
calls = []  # For tests: (softmax mode, dtype, queries, keys) of each attention call.


def _require(condition, what):
    if not condition:
        raise RuntimeError(f"Habana contract: {what}")


def _check_mask(mask, q, k):
    _require(mask.dtype in (torch.bool, q.dtype), "a mask is boolean or has the query's dtype")
    if mask.ndim == 2 and q.device.type == "hpu":  # Only later releases expand [Lq, Lk].
        mask = mask[(None,) * (q.ndim - 2)]
    _require(mask.ndim == q.ndim, "a mask has the query's rank")
    full = (*q.shape[:-1], k.shape[-2])
    _require(mask.shape[-1] == full[-1], "a mask covers every key")
    _require(all(n in (1, m) for n, m in zip(mask.shape, full, strict=True)), "a mask broadcasts")


def _check_rows(mask):
    # The kernel may read.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        visible = mask if mask.dtype == torch.bool else mask > -1e8
        _require(visible.any(-1).all(), "no row is fully masked")


def _valid_lengths(q, k, is_causal, later):
    """Checks the arguments after the eighth, and returns the one that changes the result."""
    _require(q.device.type == "hpu", "some releases take only eight arguments")
    _require(len(later) == 7, "beyond eight arguments, only vllm-gaudi's fifteen are known")
    _recompute, lengths, padding_side, dropout_mask, probabilities, window, sinks = later
    _require(not dropout_mask and not probabilities, "further results are not imitated")
    _require(sinks is None, "sinks are not imitated")
    # Whether the window's size counts the query's own key is not documented.
    hides_nothing = window == (-1, -1) or (is_causal and window[0] >= k.shape[-2])
    _require(hides_nothing, "a window_size shorter than the keys is not imitated")
    if lengths is not None:
        _require(is_causal and padding_side == "right", "valid_seq_len is causal, padded right")
        _require(lengths.shape == q.shape[:1], "valid_seq_len is [B]")
    return lengths


def attend(q, k, v, mask, dropout_p, is_causal, scale, valid_seq_len, allow_blind_rows):
    """The arithmetic, on CPU tensors. Every softmax mode is exact here."""
    if mask is not None and not allow_blind_rows and not torch.compiler.is_compiling():
        _check_rows(mask)
    if mask is not None and q.shape[-2] * k.shape[-2] * q.element_size() >= NAN_FROM_BYTES:
        return q.new_full((*q.shape[:-1], v.shape[-1]), torch.nan)
    # Torch too aligns a causal mask to the top left, and lets consecutive heads share.
    output = F.scaled_dot_product_attention(
        q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=q.ndim == 4
    )
    if valid_seq_len is not None:
        for sequence, length in zip(output, valid_seq_len.tolist(), strict=True):
            sequence[..., length:, :] = 0
    return output


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        /,
        *later,
    ):
        _require(
            q.ndim in (3, 4) and q.ndim == k.ndim == v.ndim, "tensors are [B, H, L, D] or [B, L, D]"
        )
        _require(
            q.dtype == k.dtype == v.dtype and q.dtype in (torch.float32, torch.bfloat16),
            "float32 or bfloat16",
        )
        _require(q.numel() and k.numel(), "empty inputs return uninitialised memory")
        _require(q.shape[-1] == k.shape[-1] <= 576, "head sizes agree and are at most 576")
        _require(
            type(dropout_p) is float and type(is_causal) is bool,
            "dropout_p is a float and is_causal a bool",
        )
        _require(scale is None or type(scale) is float, "scale is None or a float")
        _require(isinstance(softmax_mode, str), "softmax_mode is a string")
        mode = softmax_mode.lower()
        _require(mode in ("none", "fast", "fp32"), "softmax_mode is None, fast or fp32")
        _require(mode == "none" or q.dtype == torch.bfloat16, "fp32 and fast softmax need bfloat16")
        _require(
            mode != "fp32" or not (q.requires_grad or k.requires_grad or v.requires_grad),
            "fp32 softmax takes no gradients",
        )
        _require(attn_mask is None or not is_causal, "a mask and is_causal are not combined")
        if attn_mask is not None:
            _check_mask(attn_mask, q, k)
        lengths = _valid_lengths(q, k, is_causal, later) if len(later) > 0 else None
        if not torch.compiler.is_compiling():
            calls.append((mode, q.dtype, q.shape[-2], k.shape[-2]))
        # vllm-gaudi's decoder masks its padding rows fully, and ignores what they return.
        allow_blind_rows = len(later) > 0
        kernel = torch.ops.gaudi_bed.fused_sdpa if q.device.type == "hpu" else attend
        return kernel(q, k, v, attn_mask, dropout_p, is_causal, scale, lengths, allow_blind_rows)


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(x, cos, sin, position_ids, offset, mode, /):
    _require(
        x.ndim == 3 and cos.shape == sin.shape == (len(x), 1, x.shape[-1]),
        "x is [T, H, D] and tables [T, 1, D]",
    )
    _require(position_ids is None and offset == 0, "only plain tables are known to work")
    _require(isinstance(mode, RotaryPosEmbeddingMode), "mode is a RotaryPosEmbeddingMode")
    if mode is RotaryPosEmbeddingMode.PAIRWISE:
        partner = torch.stack([-x[..., 1::2], x[..., 0::2]], dim=-1).flatten(-2)
    else:
        first, second = x.chunk(2, dim=-1)
        partner = torch.cat([-second, first], dim=-1)
    return x * cos + partner * sin  # Any float32 input makes the result float32.
