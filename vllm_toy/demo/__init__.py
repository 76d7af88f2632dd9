"""What `vllm-toy demo` runs: two small engines, each with a planted fault."""
