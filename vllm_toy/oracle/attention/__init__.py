"""Judges one attention call: exact result, budget, comparison, and on failure diagnosis."""
