from vllm_toy.oracle.attention.views import attention_weights, head_kv, row_ratios

__all__ = ["attention_weights", "head_kv", "row_ratios"]
