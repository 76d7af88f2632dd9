"""Counts what reaches an `hpu` device: shapes, matrix FLOPs and the largest tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

# Larger results are allocated and not computed. No tower reads one back or branches on one.
_COMPUTED_ELEMENTS = 2**16
_REMEMBERED_RESULTS = 4096
_COPIES = ("aten::_to_copy", "aten::copy_")
_ALLOCATIONS = ("aten::empty", "aten::new_empty", "aten::_unsafe_view")

Shape = tuple[str, tuple[torch.Size, ...]]  # An op, and the sizes of its tensors.


def _tensors(x: object) -> list[Tensor]:
    """Torch's own tree functions would take most of the run."""
    if isinstance(x, list | tuple):
        return [tensor for each in x for tensor in _tensors(each)]
    return [x] if isinstance(x, Tensor) else []


def _layouts(x: object) -> object:
    if isinstance(x, list | tuple):
        return tuple(map(_layouts, x))
    return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x


def _allocated(blank: Any) -> object:
    if isinstance(blank, list | tuple):
        return type(blank)(map(_allocated, blank))
    return torch.empty_strided(blank.shape, blank.stride(), dtype=blank.dtype, device="hpu")


def _flops(name: str, args: tuple[Any, ...]) -> int:
    if name == "gaudi_bed::fused_sdpa":
        query, key = args[:2]
        return 4 * query.numel() * key.shape[-2]
    if name in ("aten::mm", "aten::addmm", "aten::bmm"):
        left, right = args[-2:]
        return 2 * left.numel() * right.shape[-1]
    if name == "aten::convolution":  # Patch embeddings, whose stride is their kernel.
        pixels, weight = args[:2]
        return 2 * pixels.numel() * len(weight)
    return 0


class OpCounts(TorchDispatchMode):
    """Views, allocations and copies between host and device compile nothing, and have no shape."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: set[Shape] = set()
        self.flops = 0
        self.largest_bytes = 0
        self._results: dict[object, object] = {}

    def __torch_dispatch__(
        self, op: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        inputs = _tensors((args, *kwargs.values()))
        devices = {x.device.type for x in inputs}
        if kwargs.get("device") is not None:
            devices.add(kwargs["device"].type)
        if "hpu" not in devices:
            return op(*args, **kwargs)
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op.decompose(*args, **kwargs)
        name = op._schema.name
        is_transfer = name in _COPIES and "cpu" in devices
        if op.is_view or is_transfer or name.startswith(_ALLOCATIONS):
            return op(*args, **kwargs)

        result = self._run(op, args, kwargs)
        outputs = _tensors(result)
        self.shapes.add((name, tuple(x.shape for x in inputs + outputs)))
        self.flops += _flops(name, args)
        self.largest_bytes = max([self.largest_bytes, *(x.nbytes for x in outputs)])
        return result

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if op is not torch.ops.aten.index.Tensor and reads_values & set(op.tags):
            return op(*args, **kwargs)
        blank = self._without_values(op, args, kwargs)
        if sum(x.numel() for x in _tensors(blank)) <= _COMPUTED_ELEMENTS:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        return _allocated(blank)

    def _without_values(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        key = (op, _layouts((args, *kwargs.items())))
        if key not in self._results:
            if len(self._results) == _REMEMBERED_RESULTS:
                self._results.clear()
            args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
            kwargs = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
            self._results[key] = op(*args, **kwargs)
        return self._results[key]
