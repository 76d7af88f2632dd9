"""Which keys each query sees, and what is added to its logits."""

import torch

from vllm_toy.oracle.attention.problem import Cells, Problem

# An additive mask at or below this hides its key. Float16's lowest number is -65504.
HIDING_BIAS = -6e4


def _key_range(problem: Problem, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The first key and one past the last that each row may see, each `[r]`."""
    first, end = torch.zeros_like(rows), torch.full_like(rows, problem.num_keys)
    if problem.seq_lens is not None:
        lengths = torch.tensor(problem.seq_lens)
        sequence = torch.bucketize(rows, lengths.cumsum(0), right=True)
        end = lengths.cumsum(0)[sequence]
        first = end - lengths[sequence]
    position = rows + problem.query_offset
    if problem.is_causal:
        end = end.minimum(position + 1)
    if problem.window is not None:
        first = first.maximum(position - problem.window + 1)
        end = end.minimum(position + problem.window)
    return first, end


def keys_per_row(problem: Problem) -> int:
    """An upper bound on the keys that one query sees."""
    bounds = [problem.num_keys]
    if problem.seq_lens is not None:
        bounds.append(max(problem.seq_lens))
    if problem.window is not None:
        bounds.append(2 * problem.window)
    if problem.key_indices is not None:
        bounds.append(problem.key_indices.shape[-1])
    return max(1, min(bounds))


def candidate_keys(problem: Problem, cells: Cells) -> torch.Tensor:
    """Ascending indices, at least one, that include every key which these rows see."""
    if problem.key_indices is not None:
        keys = problem.key_indices[cells.batch, cells.rows].unique()
        keys = keys[keys >= 0]
    else:
        first, end = _key_range(problem, cells.rows)
        keys = torch.arange(int(first.min()), max(int(first.min()), int(end.max())))
    return keys if len(keys) else torch.zeros(1, dtype=torch.long)


def mask_of(problem: Problem, cells: Cells, keys: torch.Tensor) -> torch.Tensor | None:
    """`attn_mask` for these cells and keys, `[h or 1, r, c]`."""
    mask = problem.attn_mask
    if not isinstance(mask, torch.Tensor):
        return None if mask is None else mask(cells, keys)
    heads = cells.heads if mask.shape[1] > 1 else torch.zeros(1, dtype=torch.long)
    return mask[cells.batch][heads[:, None, None], cells.rows[:, None], keys]


def hidden_and_bias(
    problem: Problem, cells: Cells, keys: torch.Tensor
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Return what is hidden and what is added, each `[h or 1, r, c]`, or None for nothing."""
    device = problem.query.device
    hidden, biases = [], []
    first, end = _key_range(problem, cells.rows)
    if first.max() > keys[0] or end.min() <= keys[-1]:
        hidden.append(((keys < first[:, None]) | (keys >= end[:, None]))[None].to(device))
    if problem.key_indices is not None:
        picks = problem.key_indices[cells.batch, cells.rows]
        counts = torch.zeros(len(picks), len(keys), dtype=torch.float64)
        counts.scatter_add_(1, torch.searchsorted(keys, picks), (picks >= 0).double())
        hidden.append((counts == 0)[None].to(device))
        # A key that is gathered n times weighs n times as much.
        biases.append(counts.clamp_(min=1).log_()[None].to(device))
    if (mask := mask_of(problem, cells, keys)) is not None:
        if mask.dtype == torch.bool:
            hidden.append(~mask)
        else:
            hidden.append(mask <= HIDING_BIAS)
            biases.append(mask.double().masked_fill(hidden[-1], 0))
    if problem.alibi_slopes is not None:
        distance = (cells.rows[:, None] + problem.query_offset - keys).abs().to(device)
        biases.append(-problem.alibi_slopes[cells.batch, cells.heads, None, None] * distance)
    while len(hidden) > 1:
        hidden.append(hidden.pop() | hidden.pop())
    return (hidden[0] if hidden else None), (sum(biases[1:], biases[0]) if biases else None)
