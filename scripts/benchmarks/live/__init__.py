"""Shadow mode under saturating load: its CPU time, and how soon it reports."""
