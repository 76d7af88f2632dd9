"""The workbench: looks inside the attention of any torch model. It needs no vLLM."""
