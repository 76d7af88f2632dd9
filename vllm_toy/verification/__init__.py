"""A whole model against transformers: workload, outputs, parts, narrowing down."""
