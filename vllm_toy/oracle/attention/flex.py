"""FlexAttention's `mask_mod`, `score_mod` and `BlockMask`, evaluated a block at a time."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.problem import Cells, MaskFunction, ScoreFunction
from vllm_toy.oracle.attention.spec import MaskMod, ScoreMod

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# Maps places among a block's heads, rows and keys, each a scalar tensor, to a scalar tensor.
_Pointwise = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Indices:
    """What a function is told about the cells and keys of one block."""

    def __init__(self, batch: int, cells: Cells, keys: Tensor, device: torch.device) -> None:
        self.batch = torch.tensor(batch, device=device)
        self.heads = cells.heads.to(device)
        self.rows = cells.rows.to(device)
        self.keys = keys.to(device)

    def evaluate(self, name: str, function: _Pointwise) -> Tensor:
        """`[h, r, c]`. Torch's own `create_mask` gives the function its usual scalars."""
        from torch.nn.attention.flex_attention import create_mask  # It takes seconds to import.

        def at(_batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            return function(head, row, key)

        size = (len(self.heads), len(self.rows), len(self.keys))
        try:
            return create_mask(at, 1, *size, device=self.keys.device)[0]
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The function is the user's.
            reason = str(error).partition("\n")[0]
            raise InputError(f"{name} raised {type(error).__name__}: {reason}") from error


def mask_function(
    mask_mod: "MaskMod | BlockMask", shape: tuple[int, ...], first_batch: int, device: torch.device
) -> MaskFunction:
    """`shape` is the call's `[B, H, L, S]`, and `first_batch` the number of its first entry."""
    if not callable(mask_mod):
        return _block_mask_function(mask_mod, shape, device)

    def attends(cells: Cells, keys: Tensor) -> Tensor:
        at = _Indices(first_batch + cells.batch, cells, keys, device)
        mask = at.evaluate(
            "mask_mod", lambda h, r, c: mask_mod(at.batch, at.heads[h], at.rows[r], at.keys[c])
        )
        if mask.dtype != torch.bool or mask.ndim != 3:
            raise InputError(f"mask_mod must return one boolean, not {_what(mask)}")
        is_shared_by_heads = mask.stride(0) == 0
        return mask[:1] if is_shared_by_heads else mask

    return attends


def score_function(score_mod: ScoreMod, first_batch: int, device: torch.device) -> ScoreFunction:
    def modified(scores: Tensor, cells: Cells, keys: Tensor) -> Tensor:
        at = _Indices(first_batch + cells.batch, cells, keys, device)
        result = at.evaluate(
            "score_mod",
            lambda h, r, c: score_mod(
                scores[h, r, c], at.batch, at.heads[h], at.rows[r], at.keys[c]
            ),
        )
        if result.dtype == torch.bool or result.ndim != 3:
            raise InputError(f"score_mod must return one number, not {_what(result)}")
        # A copy, since the result may be a broadcast view.
        return torch.empty_like(scores).copy_(result)

    return modified


def _what(result: Tensor) -> str:
    return f"{result.dtype} of shape {list(result.shape[3:])}"


def _block_mask_function(
    block_mask: "BlockMask", shape: tuple[int, ...], device: torch.device
) -> MaskFunction:
    """As in the kernel: all of a full block, and of a partial one what its `mask_mod` allows."""
    batch, num_heads, num_rows, num_keys = shape
    *leading, mask_rows, mask_keys = block_mask.shape
    fits = len(leading) == 2 and leading[0] in (1, batch) and leading[1] in (1, num_heads)
    if not fits or (mask_rows, mask_keys) != (num_rows, num_keys):
        raise InputError(
            f"the BlockMask is {list(block_mask.shape)}, which does not fit "
            f"[B, H, L, S] = {list(shape)}"
        )
    rows_per_block, keys_per_block = block_mask.BLOCK_SIZE
    width = -(-num_keys // keys_per_block)
    partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, width).to(device)
    full = torch.zeros_like(partial)
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, width).to(device)
    allowed = mask_function(block_mask.mask_mod, shape, 0, device)

    def attends(cells: Cells, keys: Tensor) -> Tensor:
        def spread(grid: Tensor) -> Tensor:
            entry = grid.expand(batch, -1, -1, -1)[cells.batch]
            by_head = entry[cells.heads] if len(entry) > 1 else entry
            return by_head[:, cells.rows // rows_per_block][..., keys // keys_per_block]

        return spread(full) | (spread(partial) & allowed(cells, keys))

    return attends


def _listed(counts: Tensor, indices: Tensor, width: int) -> Tensor:
    """Which of `width` blocks are among the first `counts`, `[...]`, of `indices`, `[..., n]`."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    if (is_used & ((indices < 0) | (indices >= width))).any():
        raise InputError(f"the BlockMask lists a block outside the {width} that the keys fill")
    grid = torch.zeros(*counts.shape, width + 1, dtype=torch.bool, device=indices.device)
    return grid.scatter_(-1, indices.long().where(is_used, width), True)[..., :width]
