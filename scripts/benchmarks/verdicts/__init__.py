"""The verdict benchmark: `python -m scripts.benchmarks.verdicts`. The tests share its kernels."""
