"""The verdict benchmark: `python -m scripts.verdicts`. The tests share its kernels."""
