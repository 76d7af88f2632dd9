"""Judges the step from a row of logits to the chosen token. docs/method.md derives its bound."""
