"""The embedding and the output head, whose weights are read from their files as they are used."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm_toy.reference.conversion import as_in_engine

_SLICE_ELEMENTS = 2**20  # Of the output head, in float32 at a time.


def placeholder(like: Tensor, device: torch.device) -> Tensor:
    """A tensor of the same shape that takes no memory. It is NaN, so that a use shows."""
    if not like.is_floating_point():
        return torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)
    return torch.full((), torch.nan, dtype=torch.float32, device=device).expand(like.shape)


class Table:
    """A `[vocabulary, hidden]` weight that stays in its file."""

    def __init__(self, stored: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        self._stored = stored
        self._dtype = dtype
        self._device = device
        self._sent: Tensor | None = None  # The whole table on the device, in its stored dtype.
        self.columns: Tensor | None = None  # If set, the other logits are left at zero.

    def parameter(self) -> nn.Parameter:
        """Return a parameter that takes no memory, and that leads lookups and products here."""
        weight = TableParameter(placeholder(self._stored, self._device), requires_grad=False)
        weight.table = self
        return weight

    def peak_bytes(self) -> int:
        """Return the memory that a product with the table takes on the device."""
        sent = 0 if self._device.type == "cpu" else self._stored.nbytes
        return sent + 4 * min(_SLICE_ELEMENTS, self._stored.numel())

    def release(self) -> None:
        self._sent = None

    def rows(self, index: Any) -> Tensor:
        picked = self._stored[index.cpu() if isinstance(index, Tensor) else index]
        # Always a copy, since observers write into what they are shown.
        return picked.to(self._device).to(self._dtype).to(torch.float32, copy=True)

    def linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply `[..., hidden]` with the table, which gives `[..., vocabulary]`."""
        if self.columns is None:
            if self._sent is None:
                self._sent = self._stored.to(self._device)
            logits = self._multiply(input, self._sent)
        else:
            logits = input.new_zeros(*input.shape[:-1], len(self._stored))
            rows = self._stored[self.columns].to(self._device)
            logits[..., self.columns.to(self._device)] = self._multiply(input, rows)
        return logits if bias is None else logits + bias

    def _multiply(self, input: Tensor, rows: Tensor) -> Tensor:
        slices = rows.split(max(1, _SLICE_ELEMENTS // rows.shape[1]))
        widened = (as_in_engine(x, self._dtype).float() for x in slices)
        return torch.cat([F.linear(input, x) for x in widened], dim=-1)


class TableParameter(nn.Parameter):
    """Replaces only the ops that read the weight, so that all else in its module still runs."""

    table: Table

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is F.linear or func is F.embedding:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | dict(kwargs)
            table = named["weight"].table
            if func is F.embedding:
                return table.rows(named["input"])
            return table.linear(named["input"], named.get("bias"))
        if func is Tensor.__getitem__:
            return args[0].table.rows(args[1])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
