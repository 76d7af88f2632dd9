"""Shadow mode on SmolLM2 under saturating load: its CPU time, and how soon it reports."""
