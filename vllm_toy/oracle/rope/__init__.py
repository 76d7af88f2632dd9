"""Judges a rotary position embedding, in the same steps as attention. `check.examine` shows them.

Shapes use `B` for the batch, `N` for rows, `H` for heads and `D` for the head size. A pair is two
channels that rotate together.
"""
