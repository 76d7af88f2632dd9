"""What a device held for some tokens, which need not be of one request."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from vllm_toy.oracle.parts.layout import Inner

TOKEN_IDS = "token_ids"
POSITIONS = "positions"
IS_DECODE = "is_decode"
LOGITS = "logits"  # [n, vocabulary]
HAS_LOGITS = "has_logits"


def module_key(path: str, slot: str) -> str:
    """`path` is the engine's. `slot` is "input", "input_residual" or "output"."""
    return f"module/{path}/{slot}"


def kernel_key(depth: int, inner: Inner) -> str:
    """For the attention kernel of one layer. These tensors are `[n, heads, D]`."""
    return f"kernel/{depth}/{inner}"


@dataclass(frozen=True)
class Sample:
    tensors: Mapping[str, Tensor]  # Each has a row for each token.
    called: list[str]  # The engine's modules that were tapped, in the order of their calls.
    scales: Mapping[int, float]  # By depth, what the model told its attention kernel.

    def __len__(self) -> int:
        return len(self.tensors[TOKEN_IDS])

    def of_module(self, path: str, is_output: bool) -> Tensor | None:
        """`[n, width]`, in float32. vLLM adds the residual inside the norm that follows."""
        held = self.tensors.get(module_key(path, "output" if is_output else "input"))
        if held is None:
            return None
        residual = None if is_output else self.tensors.get(module_key(path, "input_residual"))
        return held.float() if residual is None else held.float() + residual

    def of_kernel(self, depth: int, inner: Inner) -> Tensor | None:
        held = self.tensors.get(kernel_key(depth, inner))
        return None if held is None else held.float()
