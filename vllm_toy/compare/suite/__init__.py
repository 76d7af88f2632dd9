"""The parity suite: seeded cases for the ops, judged by the oracle on any device."""
