"""The interface to a vision tower. No answer may come from the kernel's arguments."""

import abc
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from vllm_toy.integration.patching import require
from vllm_toy.integration.protocols import Guard
from vllm_toy.oracle.rope.spec import RopeSpec

# An image's rows and columns of patches, in the form that the ops and the oracle take.
Grid = tuple[int, int]


class ImageFrame(NamedTuple):
    """An image, a tile of one or a frame of a video. No patch sees beyond its frame."""

    grid: Grid
    item: int  # Which of the tower's inputs it belongs to.
    number: int = 0  # Within that input.


class TowerCall(NamedTuple):
    """The frames that a layer gets at once. Any further rows are padding."""

    frames: list[ImageFrame]
    pads_each: bool = False  # Every frame is padded to one length, and not only the last.


# Is given the calls that each layer is about to get.
OnCalls = Callable[[list[TowerCall]], object]


def is_plain(module: nn.Module, home: str, name: str, *variants: str) -> bool:
    """Whether the module is vLLM's class `name`, our replacement of it, or a known variant.

    Any other subclass may compute something else.
    """
    # A model that holds a tower has imported its module. Others need not pay for the import.
    stock = sys.modules.get(f"vllm.model_executor.models.{home}")
    if stock is None:
        return False
    require(stock, name)
    kind = type(module)
    is_known = kind is getattr(stock, name) or kind.__name__ in variants or is_ours(module)
    return is_known and isinstance(module, getattr(stock, name))


def is_ours(module: nn.Module) -> bool:
    return type(module).__module__.startswith("vllm_toy.")


def unwrapped(blocks: Sequence[nn.Module]) -> list[Any]:
    """The blocks without the `torch.compile` wrappers that vllm-gaudi puts them in."""
    return [getattr(block, "_orig_mod", block) for block in blocks]


def vision_config_in(config: Any) -> Any:
    """The vision part of a transformers configuration, or None."""
    return getattr(getattr(config, "thinker_config", config), "vision_config", None)


class TowerLayer(NamedTuple):
    """One attention layer of a tower, and the modules to hook in it."""

    name: str  # Within the model.
    attention: nn.Module
    num_heads: int  # On this rank.
    head_size: int
    kernel: nn.Module | None  # The child that attends, if there is one.
    projection: nn.Module
    has_windows: bool = False


class LayerListener(Protocol):
    """The stages of one call, in order. Tensors are `[..., H, D]` or `[..., H * D]`."""

    def on_projected(self, query: Tensor, key: Tensor, value: Tensor) -> object:
        """Gets Q, K and V before any RoPE, each `[N, H, D]`."""

    def on_rotated(self, query: Tensor, key: Tensor) -> object: ...

    def on_attended(self, output: Tensor) -> object: ...


class Tower(abc.ABC):
    """One tower of a loaded model, as vLLM built it or as `models/` replaced it."""

    family: ClassVar[str]  # As messages name it.

    def __init__(self, name: str, module: nn.Module, config: Any) -> None:
        self.name = name
        self.module = module
        self.config = config  # The checkpoint's `vision_config`, if the model holds one.

    @classmethod
    @abc.abstractmethod
    def is_in(cls, model_config: Any) -> bool:
        """Whether a model that is yet to be loaded will have such a tower."""

    @classmethod
    @abc.abstractmethod
    def fits(cls, module: nn.Module, config: Any) -> bool: ...

    @abc.abstractmethod
    def layers(self) -> list[TowerLayer]: ...

    def seq_lens(self, layer: TowerLayer, grid: Grid) -> list[int]:
        """The lengths of a frame's runs of patches, which see only each other."""
        rows, columns = grid
        return [rows * columns]

    def row_order(self, grid: Grid) -> Tensor:
        """Where a frame's patches, taken row by row, stand among its rows of a call."""
        rows, columns = grid
        return torch.arange(rows * columns, device="cpu")

    @abc.abstractmethod
    def rope(self, grids: Sequence[Grid]) -> RopeSpec | None:
        """How the patches of these frames, taken row by row, should be rotated, if at all."""

    @abc.abstractmethod
    def follow_images(self, guard: Guard, on_calls: OnCalls) -> None:
        """From now on, call `on_calls` whenever the tower is given images."""

    @abc.abstractmethod
    def follow_layer(self, layer: TowerLayer, guard: Guard, listener: LayerListener) -> None:
        """From now on, tell `listener` of the layer's calls. Hooks return what it returns."""

    def _calls(self, frames: list[ImageFrame]) -> list[TowerCall]:
        """Group the frames into calls. vLLM's towers take all at once, and ours take passes."""
        tower: Any = self.module
        if not is_ours(tower):
            return [TowerCall(frames)]
        passes = tower.passes([frame.grid for frame in frames])
        return [TowerCall(frames[part], tower.pads_images) for part in passes]

    def _follow_projections(
        self, qkv: nn.Module, layer: TowerLayer, guard: Guard, listener: LayerListener
    ) -> None:
        """Hook the layer's two projections.

        Stock blocks may call `attention.forward` directly, so only its children's hooks fire.
        """

        @guard
        def after_qkv(module: nn.Module, args: object, output: tuple[Tensor, object]) -> object:
            by_head = output[0].reshape(-1, 3, layer.num_heads, layer.head_size)
            return listener.on_projected(*by_head.unbind(1))

        @guard
        def before_projection(module: nn.Module, args: tuple[Tensor, ...]) -> object:
            return listener.on_attended(args[0])

        qkv.register_forward_hook(after_qkv)
        layer.projection.register_forward_pre_hook(before_projection)

    def _follow_kernel(self, kernel: nn.Module, guard: Guard, listener: LayerListener) -> None:
        @guard
        def before(module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> object:
            named = dict(zip(("query", "key"), args, strict=False)) | kwargs
            return listener.on_rotated(named["query"], named["key"])

        kernel.register_forward_pre_hook(before, with_kwargs=True)
