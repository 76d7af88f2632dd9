"""Errors whose message is meant for the user. Commands print them without a traceback."""


class ToyError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(ToyError, ValueError):
    """A setting, a tensor or a file is not what it has to be."""


class UnsupportedError(ToyError, RuntimeError):
    """The request is sound, but this platform or this vLLM version cannot meet it."""


class RequestRefused(UnsupportedError):
    """An engine or a server did not answer one request, and can still answer others."""


class EngineLost(UnsupportedError):
    """An engine or a server died, or stopped answering."""

    @classmethod
    def after(cls, seconds: float) -> "EngineLost":
        return cls(f"the engine stalled for {seconds:.0f} s (--timeout)")


# Torch's allocators, C++, the loader and the system each have their own words for it.
_OUT_OF_MEMORY = (
    "out of memory",
    "outofmemory",
    "allocate memory",
    "bad_alloc",
    "failed to map segment",
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether memory ran out, also if that has since been wrapped in another error."""
    while error is not None:
        text = f"{type(error).__name__} {error}".lower()
        # Our own messages quote the user's text.
        says_so = not isinstance(error, ToyError) and any(x in text for x in _OUT_OF_MEMORY)
        if says_so or isinstance(error, MemoryError):
            return True
        error = error.__cause__ or error.__context__
    return False
