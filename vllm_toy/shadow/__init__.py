"""Shadow mode: taps on a serving model, the choice of what to check, and the checking thread."""
