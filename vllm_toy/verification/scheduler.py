"""What the scheduler made of the workload: the paths it took, and the blocks it reused."""

from collections.abc import Iterator, Sequence

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.results.report import PREFIX_CACHE, PartResult, RequestResult
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.exchange import Answer
from vllm_toy.verification.recorded import RecordedRequests, common_length
from vllm_toy.verification.traits import Trait

_WHY_NOT_TAKEN = {
    Trait.CHUNKING: "the scheduler split no prompt; a smaller --max-num-batched-tokens would",
    Trait.PREEMPTION: "the requests had ended before they could be preempted",
    Trait.SPECULATION: "the drafter proposed none",
}


def untaken_paths(answers: Sequence[Answer], recorded: RecordedRequests) -> Iterator[Skipped]:
    """List the paths that some request was meant to take, and that the recording shows none did."""
    seen = [answer for answer in answers if recorded.holds_all_of(answer)]
    taken = {trait for answer in seen for trait in recorded.paths_of(answer)}
    for trait, why in _WHY_NOT_TAKEN.items():
        if trait not in taken and any(trait in answer.request.traits for answer in seen):
            yield Skipped(Reason.PATH_NOT_TAKEN, trait, why)


def false_hits(answers: Sequence[Answer], results: Sequence[RequestResult]) -> list[PartResult]:
    """Blame the prefix cache if a request reused more tokens than it shares with an earlier one.

    A connector may keep blocks from an earlier run, so the request must be a look-alike, which no
    such run has sent, or have wrong logprobs. Media are left to the judge of preprocessing.
    """
    wrong = {result.name for result in results if result.verdict == Verdict.BUG}
    evidence = {}
    for place, answer in enumerate(answers):
        request = answer.request
        if request.media or not (request.name in wrong or Trait.LOOK_ALIKE in request.traits):
            continue
        shared = max((common_length(answer.prompt, x.fed) for x in answers[:place]), default=0)
        if answer.num_cached > shared:
            evidence[request.name] = (
                f"{request.name!r} took {answer.num_cached:,} tokens from a cache, and shares only "
                f"{shared:,} with an earlier request."
            )
    if not evidence:
        return []
    finding = Finding(Verdict.BUG, ("false_hit",), evidence=tuple(evidence.values()))
    return [PartResult(PREFIX_CACHE, PREFIX_CACHE, finding, requests=tuple(evidence))]
