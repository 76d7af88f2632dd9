"""Single tokens, from a serving model or a recording, judged without their history."""
