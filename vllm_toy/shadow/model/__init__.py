"""The check of the whole model: the worker copies tokens, and another process judges them."""
