"""Small helpers for text that people read."""

from collections.abc import Sequence

_MAX_NAMES = 6


def printable(text: object) -> str:
    """Spell out control characters, which a terminal or a log would otherwise act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[str]) -> str:
    """Join the first few names, and count the rest."""
    shown = ", ".join(names[:_MAX_NAMES])
    return shown if len(names) <= _MAX_NAMES else f"{shown} and {len(names) - _MAX_NAMES:,} more"
