"""Wrong-output bugs from public trackers, under `verify` and under vLLM's own rules."""
