"""Single tokens from a serving model, judged without their history and over many passes."""
