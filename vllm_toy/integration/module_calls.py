"""Sees every call of a module, for a while."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from vllm_toy.integration.patching import undone_by, wrap

_PLATFORMS = ("cuda", "hip", "xpu", "hpu", "cpu", "oot", "native")


def platform_methods(module: nn.Module) -> list[str]:
    """The versions of `forward` for each platform. A model may call one directly."""
    return [f"forward_{name}" for name in _PLATFORMS if hasattr(type(module), f"forward_{name}")]


def around_calls(
    module: nn.Module,
    before: Callable[..., None],
    after: Callable[..., None],
    undo: contextlib.ExitStack,
    methods: Sequence[str],
) -> None:
    """`before` gets the module, args and kwargs, and `after` also the result.

    A direct call of one of `methods`, which skips the module's hooks, counts as a call too.
    """
    is_in_hooks = False

    def enter(*arguments: Any) -> None:
        nonlocal is_in_hooks
        is_in_hooks = True
        before(*arguments)

    def leave(*arguments: Any) -> None:
        nonlocal is_in_hooks
        is_in_hooks = False
        after(*arguments)

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_in_hooks:
            return original(*args, **kwargs)
        enter(module, args, kwargs)
        result = original(*args, **kwargs)
        leave(module, args, kwargs, result)
        return result

    # Outermost, so that what other hooks do counts as the module's doing.
    undo.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
    undo.enter_context(module.register_forward_hook(leave, with_kwargs=True))
    if methods:
        with undone_by(undo):
            for name in methods:
                wrap(module, name, forward)
