"""The host platform: stock vLLM on a machine with no accelerator."""
