"""One attention call, as it should have been computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vllm_toy.oracle.finding import Numbering


class Cells(NamedTuple):
    """Some heads and query rows of one batch entry. A cell is one (head, row) pair."""

    batch: int
    heads: torch.Tensor  # [h]
    rows: torch.Tensor  # [r], ascending

    def of(self, x: torch.Tensor) -> torch.Tensor:
        """Pick `[h, r, ...]` from `[B, H, L, ...]`, as float64."""
        x = x[self.batch]
        if x.element_size() == 1:  # Torch cannot index float8.
            x = x.half()
        return x[self.heads[:, None], self.rows].double()


# Maps cells and key indices [c] to a boolean or additive [h or 1, r, c].
MaskFunction = Callable[[Cells, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Problem:
    """Validated inputs. Fields mean what the keywords of `check_attention` mean."""

    query: torch.Tensor  # [B, H, L, D]
    key: torch.Tensor  # [B, Hkv, S, D]
    value: torch.Tensor  # [B, Hkv, S, Dv]
    kv_heads: torch.Tensor  # [H]: the key and value head of each query head
    scale: float
    numbering: Numbering
    attn_mask: torch.Tensor | MaskFunction | None = None  # [B, H or 1, L, S]
    is_causal: bool = False
    query_offset: int = 0
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [H]
    alibi_slopes: torch.Tensor | None = None  # [B, H]
    seq_lens: tuple[int, ...] | None = None
    key_indices: torch.Tensor | None = None  # [B, L, topk]

    @property
    def num_heads(self) -> int:
        return self.query.shape[1]

    @property
    def num_rows(self) -> int:
        return self.query.shape[2]

    @property
    def num_keys(self) -> int:
        return self.key.shape[2]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:3], self.value.shape[3])

    def sample_rows(self, count: int | None) -> torch.Tensor:
        return sample_rows(self.seq_lens or (self.num_rows,), count)


def sample_rows(seq_lens: Sequence[int], count: int | None, seed: int = 0) -> torch.Tensor:
    """A seeded sample that always has the first and last row of every sequence."""
    total = sum(seq_lens)
    if count is None or count >= total:
        return torch.arange(total)
    lengths = torch.tensor([n for n in seq_lens if n])
    chosen = torch.zeros(total, dtype=torch.bool)
    chosen[lengths.cumsum(0) - 1] = chosen[lengths.cumsum(0) - lengths] = True
    order = torch.randperm(total, generator=torch.Generator().manual_seed(seed))
    chosen[order[~chosen[order]][: max(0, count - int(chosen.sum()))]] = True
    return chosen.nonzero().flatten()
