"""Reads what the workers recorded of the sampler, and accounts for each token that they missed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_toy.oracle.sampler.records import Evidence
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.text import counted
from vllm_toy.trace.engine_runs import RecordedRun
from vllm_toy.trace.recording import read_draws
from vllm_toy.verification.exchange import Answer


class RecordedDraws(NamedTuple):
    """The evidence on an engine's sampler."""

    # In the order drawn. Data-parallel replicas may share random numbers, so they stand apart.
    by_replica: Sequence[Sequence[tuple[Answer, Evidence]]]
    by_answer: Mapping[Answer, Mapping[int, Evidence]]  # By the index in `Answer.generated`.
    skipped: Sequence[Skipped]  # The tokens without any evidence.


def draws_of(recorded: RecordedRun, answers: Sequence[Answer]) -> RecordedDraws:
    """Read the evidence on every token of these answers. Raises `InputError` if it is damaged."""
    lines = read_draws(recorded.folder)
    why_unseen = next((line.why_unseen for line in lines if line.why_unseen), None)
    if why_unseen or not lines:
        why = why_unseen or recorded.run.why_parts_incomplete or "the workers did not record it"
        return RecordedDraws((), {}, [Skipped(Reason.UNSUPPORTED, "the sampler", why)])

    by_id = {answer.request_id: answer for answer in answers}
    by_replica: dict[int, list[tuple[Answer, Evidence]]] = defaultdict(list)
    by_answer: dict[Answer, dict[int, Evidence]] = {answer: {} for answer in answers}
    for line in lines:
        for evidence in line.evidence:
            # The engine adds a suffix to the id that its caller sees, and "0_" to the first of n.
            name = evidence.request.removeprefix("0_")
            answer = by_id.get(name) or by_id.get(name.rpartition("-")[0])
            # With async scheduling, it draws one more token for a request that has stopped.
            if answer is not None and evidence.index < len(answer.generated):
                by_replica[line.replica].append((answer, evidence))
                by_answer[answer][evidence.index] = evidence
    skipped = []
    if missing := sum(len(x.generated) - len(found) for x, found in by_answer.items()):
        why = recorded.run.why_parts_incomplete or "the recording lacks them"
        skipped.append(
            Skipped(Reason.PARTS_LOST, f"the sampler on {counted(missing, 'token')}", why)
        )
    return RecordedDraws(list(by_replica.values()), by_answer, skipped)
