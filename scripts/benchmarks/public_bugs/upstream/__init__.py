"""The bugs from the tracker of vllm-project/vllm."""
