"""Keeps users' text as text."""


def printable(text: object) -> str:
    """Spell out control characters, which a terminal or a log would otherwise act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
