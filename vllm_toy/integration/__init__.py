"""What differs between vLLM versions, and the one way in which vLLM is patched."""
