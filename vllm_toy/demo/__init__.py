"""`vllm-toy demo`, with the picture, checkpoint and fault that it needs."""
