"""Scripts that are copied as they are, and so import only torch and safetensors."""
