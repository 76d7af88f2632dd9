"""Turns a failed attention or RoPE check into a folder that stands by itself."""
