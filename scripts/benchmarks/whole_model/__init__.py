"""How often `verify` is right about a whole model, and what it costs."""
