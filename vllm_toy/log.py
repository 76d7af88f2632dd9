"""The package's logger."""

import logging

# A child of vLLM's logger, so that it follows vLLM's handlers, format and level.
logger = logging.getLogger("vllm.vllm_toy")
