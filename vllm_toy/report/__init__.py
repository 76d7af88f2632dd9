"""Summaries and comparisons of traces, and their terminal output."""
