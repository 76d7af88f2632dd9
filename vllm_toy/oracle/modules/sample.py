"""What a device held for some tokens, which need not be of one request."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.reference.layout import AttentionTensor, in_turn

TOKEN_IDS = "token_ids"
POSITIONS = "positions"
IS_DECODE = "is_decode"
LOGITS = "logits"  # [n, vocabulary]
HAS_LOGITS = "has_logits"
# A recording's tokens have these too, and the last two in place of the logits.
REQUESTS = "requests"
LOGPROB_IDS = "logprob_ids"  # [n, k]
LOGPROBS = "logprobs"


def module_key(path: str, slot: str, turn: int = 0) -> str:
    """Name a tensor of the engine's module. `slot` is "input", "input_residual" or "output"."""
    return f"module/{path}/{in_turn(slot, turn)}"


def of_other_ranks(key: str) -> str:
    """Name the other ranks' `[n, ranks - 1, width]`, which is there only where they differ."""
    return f"ranks/{key}"


def kernel_key(depth: int, inner: AttentionTensor) -> str:
    """Name a tensor of one layer's attention kernel, which is `[n, heads, D]`."""
    return f"kernel/{depth}/{inner}"


@dataclass(frozen=True)
class Sample:
    tensors: Mapping[str, Tensor]  # Each has a row for each token.
    called: list[str]  # The engine's modules that were tapped, in the order of their calls.
    scales: Mapping[int, float]  # By depth, what the model told its attention kernel.

    def __len__(self) -> int:
        return len(self.tensors[TOKEN_IDS])

    def of_module(self, path: str, slot: str, turn: int) -> list[Tensor] | None:
        """Return each rank's `[n, width]` in float32. One tensor stands for ranks that agree."""
        key = module_key(path, slot, turn)
        if key not in self.tensors:
            return None
        others = self.tensors.get(of_other_ranks(key))
        return [self.tensors[key].float(), *(() if others is None else others.float().unbind(1))]

    def dtype_of(self, path: str, slot: str, turn: int) -> torch.dtype:
        return self.tensors[module_key(path, slot, turn)].dtype

    def of_kernel(self, depth: int, inner: AttentionTensor) -> Tensor | None:
        held = self.tensors.get(kernel_key(depth, inner))
        return None if held is None else held.float()
