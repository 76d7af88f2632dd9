"""Wrapping vLLM's functions: safe to do twice, and loud when the target has changed."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.version import vllm_version

_MARK = "_wrapped_by_vllm_toy"
_UNDO: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar(
    "undo", default=None
)


def _changed(owner: object, what: str) -> UnsupportedError:
    name = getattr(owner, "__name__", type(owner).__name__)
    return UnsupportedError(
        f"vllm_toy relies on {name}.{what}, which vLLM {vllm_version()} does not have"
    )


def require(owner: object, *names: str) -> None:
    """Fail, naming the attribute, unless `owner` has all of `names`."""
    for name in names:
        if not hasattr(owner, name):
            raise _changed(owner, name)


@contextlib.contextmanager
def undone_by(stack: contextlib.ExitStack) -> Iterator[None]:
    """Make the wrappers that are added inside the block last only until `stack` closes.

    Each goes on top of any earlier wrapper, even of the same one.
    """
    token = _UNDO.set(stack)
    try:
        yield
    finally:
        _UNDO.reset(token)


def _restorer(owner: object, name: str) -> Callable[[], None]:
    if name in vars(owner):
        return functools.partial(setattr, owner, name, vars(owner)[name])
    return functools.partial(delattr, owner, name)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], *parameters: str) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`.

    `owner` is a module, a class or an instance. `parameters` are the leading parameters that
    the wrapper relies on.
    """
    require(owner, name)
    original = getattr(owner, name)
    declared = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None
    if isinstance(declared, classmethod):
        original = declared.__func__
    identity = wrapper.__code__
    applied = getattr(original, _MARK, ())
    undo = _UNDO.get()
    if identity in applied and undo is None:
        return
    if tuple(inspect.signature(original).parameters)[: len(parameters)] != parameters:
        raise _changed(owner, f"{name}({', '.join(parameters)})")

    def inherited(*args: Any, **kwargs: Any) -> Any:
        # Looked up per call, so that a later patch of the class still takes effect.
        return getattr(type(owner), name)(owner, *args, **kwargs)

    is_bound = inspect.ismethod(original) and original.__self__ is owner
    inner = inherited if is_bound and name not in vars(owner) else original

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(inner, *args, **kwargs)

    if undo is not None:
        undo.callback(_restorer(owner, name))
    setattr(wrapped, _MARK, (*applied, identity))
    if isinstance(declared, classmethod | staticmethod):
        setattr(owner, name, type(declared)(wrapped))
    else:
        setattr(owner, name, wrapped)
