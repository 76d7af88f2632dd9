"""What the scheduler made of the workload: the paths it took, and the blocks it reused."""

from collections.abc import Iterator, Sequence

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.results.report import PREFIX_CACHE, PartResult, RequestResult
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.recording import RecordingIndex
from vllm_toy.verification.exchange import Answer
from vllm_toy.verification.recorded import RecordedRequests, common_length
from vllm_toy.verification.traits import Trait

_WHY_NOT_TAKEN = {
    Trait.CHUNKING: "the scheduler split no prompt; a smaller --max-num-batched-tokens would",
    Trait.PREEMPTION: "the requests had ended before they could be preempted",
    Trait.SPECULATION: "the drafter proposed none",
}


def untaken_paths(answers: Sequence[Answer], index: RecordingIndex) -> Iterator[Skipped]:
    """List the paths that some request was meant to take, and that the recording shows none did."""
    recorded = RecordedRequests(answers, index)
    seen = [answer for answer in answers if recorded.holds_all_of(answer)]
    taken = {trait for answer in seen for trait in recorded.paths_of(answer)}
    for trait, why in _WHY_NOT_TAKEN.items():
        if trait not in taken and any(trait in answer.request.traits for answer in seen):
            yield Skipped(Reason.PATH_NOT_TAKEN, trait, why)


def false_hits(answers: Sequence[Answer], results: Sequence[RequestResult]) -> list[PartResult]:
    """Blame the prefix cache if a wrong request reused more tokens than it shares with any other.

    With right outputs that is no fault, since a connector may keep blocks from an earlier run.
    """
    wrong = {result.name for result in results if result.verdict == Verdict.BUG}
    evidence = {}
    for answer in (x for x in answers if x.num_cached and x.request.name in wrong):
        if answer.request.media:  # The judge of preprocessing knows which are the same.
            continue
        others = answers[: answers.index(answer)]
        shared = max((common_length(answer.prompt, x.fed) for x in others), default=0)
        if answer.num_cached > shared:
            evidence[answer.request.name] = (
                f"{answer.request.name!r} took {answer.num_cached:,} tokens from a cache, and "
                f"shares only {shared:,} with an earlier request. Its logprobs are wrong."
            )
    if not evidence:
        return []
    finding = Finding(Verdict.BUG, ("false_hit",), evidence=tuple(evidence.values()))
    return [PartResult(PREFIX_CACHE, PREFIX_CACHE, finding, requests=tuple(evidence))]
