"""Step 4, only on failure: lost precision or a bug, and which."""
