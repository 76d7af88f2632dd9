"""FlexAttention's `mask_mod`, `score_mod` and `BlockMask`, evaluated a chunk at a time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vllm_toy.errors import InputError, is_out_of_memory
from vllm_toy.oracle.attention.problem import Cells, MaskFunction, ScoreFunction
from vllm_toy.oracle.attention.spec import MaskMod, ScoreMod

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class FlexDomain(NamedTuple):
    """The indices over which a `mask_mod` or `score_mod` is evaluated."""

    shape: tuple[int, int, int, int]  # [B, H, L, S]
    first_batch: int  # The number of its first batch entry: that of the sequence, if it is one.
    device: torch.device


class _ScalarIndexing(TorchFunctionMode):
    """Lets `table[q_idx]` work under `vmap`, where a scalar tensor cannot become an int."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is Tensor.__getitem__:
            table, index = args
            parts = index if isinstance(index, tuple) else (index,)
            if {type(part) for part in parts} in ({Tensor}, {Tensor, int}):
                return torch.ops.aten.index(table, [torch.as_tensor(part) for part in parts])
        return func(*args, **(kwargs or {}))


def _evaluate(
    name: str,
    function: Callable[..., Tensor],
    domain: FlexDomain,
    cells: Cells,
    keys: Tensor,
    *scores: Tensor,
) -> Tensor:
    """Evaluate a user's function for `cells` and `keys`, to `[h, r, c]`.

    As in FlexAttention, the function sees one scalar tensor for each argument.
    """
    batch = torch.tensor(domain.first_batch + cells.batch)
    # A diagnosis may try keys past the last, which the function's own tables do not reach.
    keys = keys.clamp(max=domain.shape[3] - 1)
    indices = [x.to(domain.device) for x in (batch, cells.heads, cells.rows, keys)]
    of_scores = (0,) * len(scores)
    over_keys = torch.vmap(function, (*of_scores, None, None, None, 0))
    over_rows = torch.vmap(over_keys, (*of_scores, None, None, 0, None))
    over_heads = torch.vmap(over_rows, (*of_scores, None, 0, None, None))
    try:
        with _ScalarIndexing():
            result = over_heads(*scores, *indices)
    except Exception as error:  # The function is the user's.
        if is_out_of_memory(error):
            raise
        reason = str(error).partition("\n")[0]
        raise InputError(f"{name} raised {type(error).__name__}: {reason}") from error
    if not isinstance(result, Tensor) or result.ndim != 3:
        raise InputError(f"{name} must return one value for each pair of a query and a key")
    return result


def mask_function(mask_mod: "MaskMod | BlockMask", domain: FlexDomain) -> MaskFunction:
    if not callable(mask_mod):
        return _block_mask_function(mask_mod, domain)

    def attends(cells: Cells, keys: Tensor) -> Tensor:
        mask = _evaluate("mask_mod", mask_mod, domain, cells, keys)
        if mask.dtype != torch.bool:
            raise InputError(f"mask_mod must return one boolean, not {mask.dtype}")
        is_shared_by_heads = mask.stride(0) == 0
        return (mask[:1] if is_shared_by_heads else mask).to(domain.device)

    return attends


def score_function(score_mod: ScoreMod, domain: FlexDomain) -> ScoreFunction:
    def modified(scores: Tensor, cells: Cells, keys: Tensor) -> Tensor:
        # A copy going in, as the function may work in place, and one coming out, which may be a
        # broadcast view.
        result = _evaluate("score_mod", score_mod, domain, cells, keys, scores.clone())
        if result.dtype == torch.bool:
            raise InputError(f"score_mod must return one number, not {result.dtype}")
        return torch.empty_like(scores).copy_(result)

    return modified


def _block_mask_function(block_mask: "BlockMask", domain: FlexDomain) -> MaskFunction:
    """Read a `BlockMask` as the kernel does: its `mask_mod` applies only in partial blocks."""
    batch, num_heads, num_rows, num_keys = domain.shape
    device = domain.device
    *leading, mask_rows, mask_keys = block_mask.shape
    fits = len(leading) == 2 and leading[0] in (1, batch) and leading[1] in (1, num_heads)
    if not fits or (mask_rows, mask_keys) != (num_rows, num_keys):
        raise InputError(
            f"the BlockMask is {list(block_mask.shape)}, which does not fit "
            f"[B, H, L, S] = {list(domain.shape)}"
        )
    rows_per_block, keys_per_block = block_mask.BLOCK_SIZE
    width = -(-num_keys // keys_per_block)
    partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, width).to(device)
    full = torch.zeros_like(partial)
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, width).to(device)
    allowed = mask_function(block_mask.mask_mod, domain)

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
