"""Step 4, only on failure: decides between precision loss and a bug, and names the cause.

`verdict.diagnose` is the entry. `search` tries the `candidates` and the `fit_*` faults on a probe,
and `trial` decides whether each one matches. `shortcuts` and `outliers` handle errors that are
small enough to be coarse rounding.
"""
