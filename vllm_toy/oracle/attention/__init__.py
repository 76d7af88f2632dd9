"""Judges one attention call. `check.examine` shows the steps.

`spec` and `call` turn the arguments into a `Problem`. It then passes `exact`, `rounding/`,
`comparison/` and, only on failure, `diagnosis/`, which import one way.

Shapes use `B` for the batch, `H` and `Hkv` for query and KV heads, `L` for query rows, `S` for
keys, and `D` and `Dv` for the head sizes. `h`, `r` and `c` are subsets of the heads, rows and keys.
A cell is one (head, row) pair, and a probe is a few cells that are examined closely.
"""
