"""Sees every call of a module, for a while."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from vllm_toy.integration.patching import undone_by, wrap


def around_calls(
    module: nn.Module,
    before: Callable[..., None],
    after: Callable[..., None],
    undo: contextlib.ExitStack,
) -> None:
    """`before` gets the module, args and kwargs, and `after` also the result."""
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
        before(module, args, kwargs)
        result = original(*args, **kwargs)
        after(module, args, kwargs, result)
        return result

    # Outermost, so that what other hooks do counts as the module's doing.
    undo.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
    undo.enter_context(module.register_forward_hook(leave, with_kwargs=True))
    # Some models, such as Pixtral, call `forward` themselves, which skips hooks.
    with undone_by(undo):
        wrap(module, "forward", forward)
