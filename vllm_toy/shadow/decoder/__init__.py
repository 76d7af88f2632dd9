"""Checks of decoder layers: what to follow, what to copy, and how it is judged."""
