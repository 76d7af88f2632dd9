"""Public wrong-output bugs of the ports of vLLM to other devices."""
