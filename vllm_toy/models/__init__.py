"""Replacements for the vision towers of vLLM's models, on our ops."""
