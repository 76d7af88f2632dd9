"""What an engine's configuration says of how far `verify` can check it."""

from typing import Any

from vllm_toy.integration.checkpoint import why_no_reference
from vllm_toy.integration.graphs import calls_every_module
from vllm_toy.integration.verify_calls import WorkerDescription
from vllm_toy.verification.limits import MIN_LOGPROBS

_NOT_EAGER = "compilation and graphs skip the taps between modules; --enforce-eager keeps them"


def why_nothing(vllm_config: Any, description: WorkerDescription) -> str | None:
    """Why not even this engine's outputs can be judged, if so."""
    if 0 <= vllm_config.model_config.max_logprobs < MIN_LOGPROBS:
        return "it gives fewer than five logprobs (--max-logprobs)"
    return why_no_reference(vllm_config, description.has_new_weights)


def why_no_parts(config: Any) -> str | None:
    """Why only this engine's outputs can be judged, if so."""
    parallel = config.parallel_config
    splits = ("decode_context_parallel_size", "prefill_context_parallel_size")
    reasons = {
        _NOT_EAGER: not calls_every_module(config),
        "speculative decoding moves positions after a step is scheduled": config.speculative_config,
        "pipeline parallelism splits the layers": parallel.pipeline_parallel_size > 1,
        "data parallelism splits the requests": parallel.data_parallel_size > 1,
        "context parallelism splits the tokens": any(getattr(parallel, x, 1) > 1 for x in splits),
        "micro-batching splits a step": getattr(parallel, "use_ubatching", False),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
