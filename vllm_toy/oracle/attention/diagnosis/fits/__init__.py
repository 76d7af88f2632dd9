"""Faults whose values are fitted to the output. Each fit yields its simplest fault first."""
