"""The border with vLLM and vllm-gaudi. Only this package and `host/` know their private names.

`runners`, `caches`, `capture` and `towers` each have a base class and a registry, so that a new
case is one subclass and one line.
"""
