"""The whole model, live: tokens are copied here, and judged in a process of their own."""
