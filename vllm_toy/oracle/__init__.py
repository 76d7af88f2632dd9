"""Judges what a device computed against a float64 reference. No arithmetic comes from `ops/`."""
