"""The stored formats, and how they are written and read. docs/traces.md describes them."""
