"""How far a verification went, and what the engine has on that no request exercised."""

from collections.abc import Sequence

from vllm_toy.reference.noise import allowed_noise
from vllm_toy.reference.source import Formats
from vllm_toy.verification.exchange import Answer
from vllm_toy.verification.outputs import JudgedOutputs
from vllm_toy.verification.result import Gap, Reach

PREEMPTION = Gap("preemption and cancelled requests", "the workload causes neither")


def reach_of(answers: Sequence[Answer], outputs: JudgedOutputs, formats: Formats) -> Reach | None:
    """Only the requests whose logprobs were judged count."""
    names = {request.name for request in outputs.requests if request.positions}
    judged = [answer for answer in answers if answer.request.name in names]
    if not judged:
        return None
    return Reach(
        longest_request=max(len(answer.fed) for answer in judged),
        widest_batch=max(answer.request.batch_size for answer in judged),
        experts_used=outputs.experts_used,
        noise=allowed_noise(formats),
        max_logprob_error=outputs.finding.max_abs_error,
    )
