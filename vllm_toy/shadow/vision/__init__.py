"""Checks of vision layers: what to copy, and how it is judged."""
