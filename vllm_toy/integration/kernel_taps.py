"""Taps inside an attention part: what its kernel, and its rotary layer, get and return."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from vllm_toy.integration.rotary import rotary_site
from vllm_toy.reference.layout import AttentionTensor

Guard = Callable[[Callable[..., Any]], Callable[..., None]]
Write = Callable[[str, Tensor], None]  # Gets a slot, and `[rows, width]`.

_OPERANDS = (AttentionTensor.QUERY, AttentionTensor.KEY, AttentionTensor.VALUE)


def _parameters(module: nn.Module) -> list[str]:
    # A custom op's `forward` takes anything.
    forward = getattr(type(module), "forward_native", type(module).forward)
    return list(inspect.signature(forward).parameters)[1:]


def _is_kernel(module: nn.Module) -> bool:
    return _parameters(module)[:3] == list(_OPERANDS)


def tap_kernel(part: nn.Module, write: Write, guard: Guard, undo: contextlib.ExitStack) -> None:
    """Unless the part has no child that takes a query, a key and a value."""
    kernels = [child for child in part.children() if _is_kernel(child)]
    if len(kernels) == 1:
        _KernelTaps(part, kernels[0], write, guard).attach(undo)


class _KernelTaps:
    def __init__(self, part: nn.Module, kernel: nn.Module, write: Write, guard: Guard) -> None:
        self._part = part
        self._kernel = kernel
        self._write = write
        self._guard = guard
        self._head_size = getattr(kernel, "head_size", 0)
        self._site = rotary_site(part, self._head_size) if self._head_size else None
        self._watching = contextlib.ExitStack()
        self._num_rows = 0
        self.before_rope = guard(self._before_rope)
        self.after_rope = guard(self._after_rope)

    def attach(self, undo: contextlib.ExitStack) -> None:
        part = self._part
        kernel = self._kernel
        guard = self._guard
        handles = [
            part.register_forward_pre_hook(guard(self._enter), with_kwargs=True),
            part.register_forward_hook(lambda *_: self._watching.close()),
            # Outermost, so that what other hooks do counts as the kernel's doing.
            kernel.register_forward_pre_hook(guard(self._on_input), prepend=True, with_kwargs=True),
            kernel.register_forward_hook(guard(self._on_output)),
        ]
        for handle in handles:
            undo.enter_context(handle)
        undo.callback(self._watching.close)

    def _enter(self, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        hidden = next((x for x in tensors if x.is_floating_point() and x.ndim > 1), None)
        self._num_rows = 0 if hidden is None else hidden.shape[:-1].numel()
        if self._site is not None:  # All layers share it, so it is watched only meanwhile.
            self._watching.enter_context(self._site.watched(self))

    def _on_input(self, kernel: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = dict(zip(_OPERANDS, args, strict=False)) | kwargs
        for slot in _OPERANDS:
            self._note(slot, named.get(slot))

    def _on_output(self, kernel: nn.Module, args: tuple[Any, ...], result: object) -> None:
        self._note(AttentionTensor.ATTENDED, result)

    def _before_rope(self, pair: Sequence[Tensor | None]) -> None:
        self._note_pair((AttentionTensor.UNROTATED_QUERY, AttentionTensor.UNROTATED_KEY), pair)

    def _after_rope(self, pair: Sequence[Tensor | None]) -> None:
        self._note_pair((AttentionTensor.ROTATED_QUERY, AttentionTensor.ROTATED_KEY), pair)

    def _note_pair(self, slots: Sequence[AttentionTensor], pair: Sequence[Tensor | None]) -> None:
        assert self._site is not None
        for slot, x in zip(slots, pair, strict=False):
            row_size = self._num_rows * self._head_size
            if x is not None and row_size and x.numel() % row_size == 0:
                self._note(slot, self._site.by_head(x, x.numel() // row_size))

    def _note(self, slot: AttentionTensor, x: object) -> None:
        """Only a tensor whose leading axes are the part's rows."""
        if not isinstance(x, Tensor) or x.element_size() == 1 or not self._num_rows:
            return
        if self._num_rows in (x.shape[:axes].numel() for axes in range(1, x.ndim)):
            self._write(slot.value, x.reshape(self._num_rows, -1))
