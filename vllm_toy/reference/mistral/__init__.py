"""The Mistral format, which transformers does not read, in the terms of its models."""
