"""Judges a rotary position embedding: exact result, budget, comparison, on failure diagnosis."""
