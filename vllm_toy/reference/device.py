"""The device that the reference computes on. Whatever judges its runs sees only CPU tensors."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.integrations import hub_kernels

from vllm_toy.errors import InputError
from vllm_toy.reference.layout import Point
from vllm_toy.reference.run import Attended, Attending, Observer

Shown = TypeVar("Shown")


def device_named(name: str) -> torch.device:
    """Return the device, or raise `InputError` if it is unknown or absent. It is not started."""
    try:
        device = torch.device(name)
        # Unlike `is_available`, counting leaves a process able to fork an engine.
        count = torch.get_device_module(device).device_count()
    except (RuntimeError, AttributeError):
        raise InputError(
            f"the reference knows no device {name!r}; use cpu, cuda or one such as cuda:1"
        ) from None
    if (device.index or 0) >= count:
        found = f"only {count}" if count else "none"
        raise InputError(f"the reference cannot run on {name}: torch finds {found} of that kind")
    return torch.device("cpu") if device.type == "cpu" else device


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Within the block, products of float32 are in float32, and never in TF32 or bfloat16."""
    backends: Any = torch.backends
    ops = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.mkldnn.conv]
    before = [op.fp32_precision for op in ops]
    # torch has an older setting beside these, and refuses to read it while the two disagree.
    older = "highest"
    with contextlib.suppress(RuntimeError):
        older = torch.get_float32_matmul_precision()
    try:
        if older != "highest":
            torch.set_float32_matmul_precision("highest")
        for op in ops:
            if op.fp32_precision not in ("none", "ieee"):
                op.fp32_precision = "ieee"
        yield
    finally:
        if older != "highest":
            torch.set_float32_matmul_precision(older)
        for op, precision in zip(ops, before, strict=True):
            if op.fp32_precision != precision:
                op.fp32_precision = precision


@contextlib.contextmanager
def plain_kernels(device: torch.device) -> Iterator[None]:
    """Within the block, transformers uses its own formulas and no installed library's kernels.

    Those, such as flash-linear-attention's, round in their own way and are what engines run too.
    """
    if device.type == "cpu":
        yield
        return
    # There is no setting for it, but transformers keeps to its formulas while it is exported.
    is_exporting = hub_kernels.is_torchdynamo_exporting
    hub_kernels.is_torchdynamo_exporting = lambda: True
    try:
        yield
    finally:
        hub_kernels.is_torchdynamo_exporting = is_exporting


def return_freed_memory(device: torch.device) -> None:
    """Hand the memory that allocators keep for later back to the system and to the GPU."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _moved(value: Any, device: torch.device, pairs: list[tuple[Tensor, Tensor]]) -> Any:
    """Return `value` with its tensors on `device`. Each and its copy join `pairs`."""
    if isinstance(value, Tensor):
        with torch.inference_mode(False):  # Or the copy would not count the writes to it.
            pairs.append((value, value.to(device)))
        return pairs[-1][1]
    if isinstance(value, Attending | Attended):
        return type(value)(*(_moved(x, device, pairs) for x in value))
    if isinstance(value, dict):
        return {name: _moved(x, device, pairs) for name, x in value.items()}
    return value


@contextlib.contextmanager
def _on_cpu(value: Shown) -> Iterator[Shown]:
    """Yield a copy on the CPU, and then take over what was written into its tensors."""
    pairs: list[tuple[Tensor, Tensor]] = []
    shown = _moved(value, torch.device("cpu"), pairs)
    copies = [(x, copy, copy._version) for x, copy in pairs if copy is not x]
    yield shown
    for x, copy, version in copies:
        if copy._version != version:
            x.copy_(copy)


class OnCpu(Observer):
    """Shows an observer a device's run as if it were on the CPU."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def _looks_at(self, method: str) -> bool:
        bound = getattr(self._observer, method)
        return getattr(bound, "__func__", None) is not getattr(Observer, method)

    def visit(self, point: Point, x: Tensor) -> None:
        with _on_cpu(x) as shown:
            self._observer.visit(point, shown)

    def padded(self, is_real: Tensor | None) -> None:
        self._observer.padded(is_real)

    def supplied(self, call: Attending) -> Tensor | None:
        if not self._looks_at("supplied"):
            return None
        with _on_cpu(call) as shown:
            return _moved(self._observer.supplied(shown), call.query.device, [])

    def attending(self, call: Attending) -> Attending:
        if not self._looks_at("attending"):
            return call
        with _on_cpu(call) as shown:
            return _moved(self._observer.attending(shown), call.query.device, [])

    def attended(self, call: Attended) -> None:
        if self._looks_at("attended"):
            with _on_cpu(call) as shown:
                self._observer.attended(shown)
