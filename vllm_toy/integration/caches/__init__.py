"""What the KV cache holds for given slots."""
