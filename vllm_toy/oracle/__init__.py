"""The float64 reference and the verdict. It shares no arithmetic with `vllm_toy.ops`."""
