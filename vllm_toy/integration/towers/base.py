"""What shadow mode asks of a vision tower. No answer may come from the kernel's arguments."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from vllm_toy.integration.protocols import Guard
from vllm_toy.oracle.rope.spec import RopeSpec

# An image's rows and columns of patches, in the form that the ops and the oracle take.
Grid = tuple[int, int]
# Is given, for each call that a layer is about to get, the images in it.
OnCalls = Callable[[list[list[Grid]]], object]


class TowerLayer(NamedTuple):
    name: str  # Within the model.
    attention: nn.Module
    num_heads: int  # On this rank.
    head_size: int
    kernel: nn.Module | None  # The child that attends, if there is one.
    projection: nn.Module


class LayerListener(Protocol):
    """The stages of one call, in order. Tensors are `[..., H, D]` or `[..., H * D]`."""

    def on_projected(self, query: Tensor, key: Tensor, value: Tensor) -> object:
        """Each is `[N, H, D]`, before RoPE."""

    def on_rotated(self, query: Tensor, key: Tensor) -> object: ...

    def on_attended(self, output: Tensor) -> object: ...


class Tower(abc.ABC):
    """One tower of a loaded model, as vLLM built it or as `models/` replaced it."""

    family: ClassVar[str]  # As messages name it.

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name = name
        self.module = module

    @classmethod
    @abc.abstractmethod
    def is_in(cls, model_config: Any) -> bool:
        """Whether a model that is yet to be loaded will have such a tower."""

    @classmethod
    @abc.abstractmethod
    def fits(cls, module: nn.Module) -> bool: ...

    @abc.abstractmethod
    def layers(self) -> list[TowerLayer]: ...

    @abc.abstractmethod
    def seq_lens(self, grids: Sequence[Grid]) -> list[int]:
        """The length of each image's run of patches, which see only each other."""

    @abc.abstractmethod
    def rope(self, grids: Sequence[Grid]) -> RopeSpec:
        """How the patches of these packed images should be rotated."""

    @abc.abstractmethod
    def follow_images(self, guard: Guard, on_calls: OnCalls) -> None:
        """From now on, call `on_calls` whenever the tower is given images."""

    @abc.abstractmethod
    def follow_layer(self, layer: TowerLayer, guard: Guard, listener: LayerListener) -> None:
        """From now on, tell `listener` of the layer's calls. Hooks return what it returns."""
