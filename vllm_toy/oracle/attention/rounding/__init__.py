"""Step 2: how far rounding may move each row."""
