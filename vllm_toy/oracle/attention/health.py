"""The former home of the health thresholds, until `workbench/signals.py` imports the new one."""

from vllm_toy.oracle.attention.comparison.health import DEAD_RMS, MANY_ZEROS

__all__ = ["DEAD_RMS", "MANY_ZEROS"]
