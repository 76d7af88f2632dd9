"""Two devices: the parity suite, and the difference between two traces."""
