"""Replacements for parts of vLLM's models."""
