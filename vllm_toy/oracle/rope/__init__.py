"""Judges a rotary position embedding."""
