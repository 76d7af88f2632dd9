"""Step 3: the kernel's output against the exact result and the budget."""
