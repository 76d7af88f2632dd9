"""Traces: what they hold, and how they are written and read. docs/traces.md has the format."""
