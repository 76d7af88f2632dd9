"""Shows the steps of a long command on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from vllm_toy.cli.output import progress
from vllm_toy.text import printable


@contextlib.contextmanager
def steps() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function of (title, done, total). A total of 0 gives the step a line and no bar."""
    current: str | None = None
    update: Callable[[int, int], None] | None = None
    with contextlib.ExitStack() as bars:

        def show(title: str, done: int, total: int) -> None:
            nonlocal current, update
            if title != current:
                bars.close()
                current = title
                update = None
                print(f"{printable(title)} ...", file=sys.stderr, flush=True)
            if total:
                update = update or bars.enter_context(progress(title))
                update(done, total)

        yield show
