"""Errors whose message is meant for the user. Commands print them without a traceback."""


class ToyError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(ToyError, ValueError):
    """A setting, a tensor or a file is not what it has to be."""


class UnsupportedError(ToyError, RuntimeError):
    """The request is sound, but this platform or this vLLM version cannot meet it."""
