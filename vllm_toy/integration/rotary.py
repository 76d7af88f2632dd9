"""Where a decoder layer rotates its queries and keys, and how to watch it do so.

Nothing here says what the rotation should be: that comes from the model's configuration.
"""

import abc
import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

_ROTARY_PACKAGE = "vllm.model_executor.layers.rotary_embedding"
_FUNCTION = "apply_rotary_pos_emb"


class RopeListener(Protocol):
    """Gets Q and K around their rotation, as the site lays them out. Neither method may raise."""

    def before_rope(self, pair: Sequence[Tensor | None]) -> None: ...

    def after_rope(self, pair: Sequence[Tensor | None]) -> None: ...


class RotarySite(abc.ABC):
    """The module or function in which a layer rotates Q and K."""

    @abc.abstractmethod
    def watched(self, listener: RopeListener) -> AbstractContextManager[None]:
        """Tell `listener` of each rotation inside the `with` block. A site serves many layers."""

    @abc.abstractmethod
    def by_head(self, x: Tensor, num_heads: int) -> Tensor:
        """Q or K as `[tokens, heads, D]`."""


class _RotaryLayer(RotarySite):
    """One of vLLM's rotary layers, which is called with positions, Q and K, and returns Q and K."""

    def __init__(self, parent: nn.Module, name: str, head_size: int) -> None:
        self._parent = parent
        self._name = name
        self._head_size = head_size

    @contextlib.contextmanager
    def watched(self, listener: RopeListener) -> Iterator[None]:
        module = self._parent.get_submodule(self._name)
        with (
            module.register_forward_pre_hook(lambda _, args: listener.before_rope(args[1:3])),
            module.register_forward_hook(lambda _, args, rotated: listener.after_rope(rotated)),
        ):
            yield

    def by_head(self, x: Tensor, num_heads: int) -> Tensor:
        return x.reshape(-1, num_heads, self._head_size)


class _RotaryFunction(RotarySite):
    """The Transformers back end's rotation, which is a function of the model's source file."""

    def __init__(self, source: ModuleType) -> None:
        self._source = source
        self._head_axis = 1

    @contextlib.contextmanager
    def watched(self, listener: RopeListener) -> Iterator[None]:
        original: Callable[..., Any] = getattr(self._source, _FUNCTION)
        serving_thread = threading.get_ident()

        def rotate(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != serving_thread:
                return original(*args, **kwargs)
            self._head_axis = kwargs.get("unsqueeze_dim", 1)
            listener.before_rope(args[:2])
            rotated = original(*args, **kwargs)
            listener.after_rope(rotated)
            return rotated

        setattr(self._source, _FUNCTION, rotate)
        try:
            yield
        finally:
            setattr(self._source, _FUNCTION, original)

    def by_head(self, x: Tensor, num_heads: int) -> Tensor:
        return x.movedim(self._head_axis, 2).flatten(0, 1)


def _is_rotary_layer(module: nn.Module, head_size: int) -> bool:
    is_vllms = any(kind.__module__.startswith(_ROTARY_PACKAGE) for kind in type(module).__mro__)
    return is_vllms and getattr(module, "head_size", None) == head_size


def _rotates_both(function: object) -> bool:
    """Whether the function takes Q, K and the table. A few take one tensor and the table."""
    function = getattr(function, "forward", function)  # The `kernels` package makes it a module.
    if not callable(function):
        return False
    return not {"cos", "sin"} & set(list(inspect.signature(function).parameters)[:2])


def rotary_site(parent: nn.Module, head_size: int) -> RotarySite | None:
    """Where `parent`, the module that holds an attention layer, rotates. None if unknown."""
    names = [name for name, child in parent.named_children() if _is_rotary_layer(child, head_size)]
    if names:
        return _RotaryLayer(parent, names[0], head_size) if len(names) == 1 else None
    for kind in type(parent).__mro__:
        source = sys.modules.get(kind.__module__)
        if source is not None and _rotates_both(getattr(source, _FUNCTION, None)):
            return _RotaryFunction(source)
    return None


class _KeyByToken(NamedTuple):
    """Passes the key on as `[tokens, 1, R]`, however the runner batches it."""

    listener: RopeListener

    def before_rope(self, pair: Sequence[Tensor | None]) -> None:
        self.listener.before_rope(_with_flat_key(pair))

    def after_rope(self, pair: Sequence[Tensor | None]) -> None:
        self.listener.after_rope(_with_flat_key(pair))


def _with_flat_key(pair: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    key = pair[1] if len(pair) == 2 else None
    return pair if key is None else (pair[0], key.reshape(-1, 1, key.shape[-1]))


class SharedKeySite(RotarySite):
    """The rotation of MLA's rotary channels, where one key stands for every head's."""

    def __init__(self, site: RotarySite) -> None:
        self._site = site

    def watched(self, listener: RopeListener) -> AbstractContextManager[None]:
        return self._site.watched(_KeyByToken(listener))

    def by_head(self, x: Tensor, num_heads: int) -> Tensor:
        return self._site.by_head(x, x.shape[-2]).expand(-1, num_heads, -1)
