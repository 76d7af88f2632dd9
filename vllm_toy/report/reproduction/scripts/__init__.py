"""These files are copied as they are, so they import only torch and safetensors."""
