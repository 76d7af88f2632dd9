"""Compares devices: `diff` of two traces, and the parity suite of seeded cases for the ops."""
