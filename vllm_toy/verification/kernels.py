"""Judges recorded attention kernels: sampled rows of Q, over all of the device's own K and V.

A token's path checks that Q, K and V are right, and takes attention's result on trust. This closes
that gap, in time and memory that grow in line with a request's length.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from vllm_toy.oracle.attention.layer_options import AttentionOptions
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Numbering, Verdict
from vllm_toy.oracle.modules.kernel import common_gain, judge_kernel, kernel_case
from vllm_toy.oracle.op import Case
from vllm_toy.reference.layout import AttentionTensor, PartId
from vllm_toy.reference.noise import allowed_noise
from vllm_toy.reference.source import Formats
from vllm_toy.results.report import PartResult
from vllm_toy.trace.recording import FLOAT8_QUERY
from vllm_toy.trace.schema import FAILURES
from vllm_toy.verification.cases import save_case
from vllm_toy.verification.parts import EXPLAINED_PARTS
from vllm_toy.verification.tokens import RecordedTokens, Tokens

_IN_THE_KERNEL = "The fault is in the attention kernel or its cache, given its Q, K and V."


class KernelJudge:
    def __init__(
        self, recorded: RecordedTokens, formats: Formats, names: Sequence[str], save: Path | None
    ) -> None:
        """`names` are the requests', by their numbers."""
        self.unjudged: set[int] = set()  # The requests that had rows without all their keys.
        self._recorded = recorded
        self._formats = formats
        self._names = names
        self._save = save
        self._saved: set[PartId] = set()

    def judge(
        self,
        part: PartId,
        depth: int,
        options: AttentionOptions,
        sinks: Tensor | None,
        requests: Sequence[Tokens],
    ) -> Iterator[PartResult]:
        """Yield a result for each request, rank and phase. `options` are transformers'."""
        # The path has compared Q times this scale, since models differ in where they apply it.
        options = options._replace(scale=self._recorded.kernels.scales[depth])
        spec = options.applied_to(AttentionSpec(layout="NHD", is_causal=True, query_offset=0))
        for tokens in requests:
            for rank in range(len(self._recorded.recordings)):
                for phase, case in self._cases(tokens, rank, depth, replace(spec, sinks=sinks)):
                    yield self._result(part, case, rank, phase, self._names[tokens.batch.number])

    def _cases(
        self, tokens: Tokens, rank: int, depth: int, spec: AttentionSpec
    ) -> Iterator[tuple[str, Case[AttentionSpec]]]:
        tensors, rows = self._tensors(tokens, rank, depth)
        if len(rows) < len(tokens.positions):
            self.unjudged.add(tokens.batch.number)
        if not len(rows):
            return
        num_heads = tensors[AttentionTensor.QUERY].shape[1]
        kv_rank = rank // self._recorded.kernels.kv_copies
        numbering = Numbering(rank * num_heads, kv_rank * tensors[AttentionTensor.KEY].shape[1])
        sinks = None if spec.sinks is None else spec.sinks[numbering.head :][:num_heads]
        is_decode = tokens.batch.is_decode[rows]
        # An engine has a kernel for each phase, and the faults of one must not blur the other's.
        for phase, own in (("prefill", rows[~is_decode]), ("decode", rows[is_decode])):
            if len(own):
                seen = {slot: x[: own[-1] + 1] for slot, x in tensors.items()}
                own_spec = replace(spec, rows=own, sinks=sinks)
                yield phase, kernel_case(seen, own_spec, self._formats, numbering)

    def _tensors(
        self, tokens: Tokens, rank: int, depth: int
    ) -> tuple[Mapping[AttentionTensor, Tensor], Tensor]:
        """Return a call's `[length, heads, D]`, zero where unrecorded, and the rows to judge."""
        recorded = self._recorded
        history = tokens._replace(positions=range(tokens.positions[-1] + 1))
        query = recorded.of_kernel(tokens, rank, depth, AttentionTensor.QUERY)
        query = query or recorded.of_kernel(tokens, rank, depth, FLOAT8_QUERY)
        attended = recorded.of_kernel(tokens, rank, depth, AttentionTensor.ATTENDED)
        key = recorded.of_kernel(history, rank, depth, AttentionTensor.KEY)
        value = recorded.of_kernel(history, rank, depth, AttentionTensor.VALUE)
        positions = torch.tensor(tokens.positions)
        if query is None or attended is None or key is None or value is None:
            return {}, positions[:0]

        def spread(rows: Tensor) -> Tensor:
            zeros = rows.new_zeros(len(history.positions), *rows.shape[1:])
            return zeros.index_put_((positions,), rows)

        tensors = {
            AttentionTensor.QUERY: spread(query[0]),
            AttentionTensor.KEY: key[0],
            AttentionTensor.VALUE: value[0],
            AttentionTensor.ATTENDED: spread(attended[0]),
        }
        has_history = (key[1] & value[1]).cummin(dim=0).values[positions]
        return tensors, positions[has_history & query[1] & attended[1]]

    def _result(
        self, part: PartId, case: Case[AttentionSpec], rank: int, phase: str, request: str
    ) -> PartResult:
        found = judge_kernel(case)
        assert case.spec.rows is not None
        # A part counts tokens and not heads, and the rows that were never recorded are no gap here.
        finding = replace(
            found,
            rows=len(case.spec.rows) if found.rows else 0,
            dtype=allowed_noise(self._formats),
            rows_not_sampled=0,
            health=(),
            head_ratios=(),
            worst=None,
        )
        gain = None if found.verdict in (Verdict.BUG, Verdict.UNCHECKED) else common_gain(case)
        if gain is not None:
            cause, evidence = gain
            finding = replace(finding, verdict=Verdict.BUG, causes=(cause,), evidence=(evidence,))
        if finding.verdict not in FAILURES:
            return PartResult(part.name, part.kind, finding, part.layer)
        file = None
        notes = [f"Those are rows of {request}.", _IN_THE_KERNEL]
        is_worth_saving = part not in self._saved and len(self._saved) < EXPLAINED_PARTS
        if self._save is not None and found.verdict == Verdict.BUG and is_worth_saving:
            self._saved.add(part)
            file, unsaved = save_case(case.shrunk(found), part.name, self._save)
            notes += unsaved
        finding = replace(finding, evidence=(*finding.evidence, *notes))
        where = (rank,), (phase,), (request,)
        return PartResult(part.name, part.kind, finding, part.layer, *where, file)
