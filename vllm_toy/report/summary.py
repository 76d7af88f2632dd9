"""`summarise` lives in `trace.summary`. This name serves `scripts/benchmark_shadow.py` alone."""

from vllm_toy.trace.summary import summarise

__all__ = ["summarise"]
