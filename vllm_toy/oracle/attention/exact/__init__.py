"""Step 1: what the call should have computed, in float64."""
