"""The checkpoint's own model in transformers, as the reference for outputs and parts."""
