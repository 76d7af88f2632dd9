"""`verify`: asks an engine or a server a workload, and judges its answers against a reference."""
