"""The reference's attention: the model's own plain formula, a few rows at a time."""

import contextlib
import sys

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from vllm_toy.reference.run import Attended, Attending, current_run

NAME = "vllm_toy_reference"
_MAX_LOGITS = 2**22


def _mask(*args: object, **kwargs: object) -> Tensor | None:
    """Build a boolean mask, even a plain causal one. It takes a quarter of a float's memory."""
    return sdpa_mask(*args, **kwargs | {"allow_is_causal_skip": False})


def _additive(mask: Tensor | None, rows: slice) -> Tensor | None:
    """These rows of a mask, `[B, 1, L, S]`, as numbers to add to the logits."""
    if mask is None:
        return None
    if mask.shape[-2] > 1:
        mask = mask[..., rows, :]
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.finfo(torch.float32).min / 2)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: object,
) -> tuple[Tensor, None]:
    """Attend with noise, under the run's observer: `[B, H, L, D]` in, and `[B, L, H, D]` out."""
    formula = sys.modules[type(module).__module__].eager_attention_forward
    run = current_run()
    noise = run.noise
    call = Attending(query, key, value, attention_mask, options)
    with torch._C.DisableTorchFunction():
        supplied = run.observer.supplied(call)
    if supplied is not None:
        return supplied, None
    call = run.observer.attending(call)
    query, key, value, attention_mask, _ = call
    options = dict(call.options)
    with noise.at(0):
        cached_key = noise.through_cache(key) if run.in_decoder else key
        cached_value = noise.through_cache(value) if run.in_decoder else value
    batch, num_heads, num_rows, _ = query.shape
    step = max(16, _MAX_LOGITS // (batch * num_heads * key.shape[2]))
    pieces = []
    # A fused kernel keeps its logits in float32.
    with contextlib.nullcontext() if noise.roundings.rounds_logits else noise.at(0):
        for start in range(0, num_rows, step):
            rows = slice(start, start + step)
            mask = _additive(attention_mask, rows)
            piece, _ = formula(module, query[:, :, rows], cached_key, cached_value, mask, **options)
            pieces.append(piece)
    output = torch.cat(pieces, dim=1)
    with noise.at(0):
        if noise.roundings.of_ops:
            noise.disturb(output, 1.5 * noise.roundings.of_ops)  # The weights, then the result.
        run.observer.attended(Attended(query, key, value, output, attention_mask, options))
    return output, None


def fits(model: PreTrainedModel) -> bool:
    """Whether a model can use this attention. Older families have theirs inside their modules."""
    source = vars(sys.modules[type(model).__module__])
    has_formula = {"ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"} <= source.keys()
    return has_formula or bool(model.is_backend_compatible())


def register() -> None:
    """Make `NAME` an `attn_implementation` of transformers."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)
