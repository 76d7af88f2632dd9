"""OpenMP and BLAS call C's `exit(1)` when memory runs out, which would read as a bug."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

_Handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@contextlib.contextmanager
def native_exits_as(code: int, message: str, output: str = "") -> Iterator[None]:
    """Within the block, C's `exit` ends the process with `code`.

    `message` then goes to standard error, and `output` to standard output.
    """
    streams = {1: output.encode(), 2: message.encode()}
    is_running = True

    @_Handler
    def on_exit(_: object) -> None:
        if is_running:
            for descriptor, data in streams.items():
                os.write(descriptor, data)
            os._exit(code)

    # Unlike `atexit`, this pair can remove a handler, which must not outlive the interpreter.
    libc = ctypes.CDLL(None)
    owner = ctypes.cast(on_exit, ctypes.c_void_p)
    libc["__cxa_atexit"](on_exit, None, owner)
    try:
        yield
    finally:
        is_running = False
        libc["__cxa_finalize"](owner)
