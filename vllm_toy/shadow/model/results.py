"""Counts what the reference found, and writes it to the trace."""

import dataclasses
import time
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from vllm_toy.log import logger
from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.wording import spans
from vllm_toy.shadow.checker import Checker
from vllm_toy.shadow.model.messages import JudgeReply, WrongPart
from vllm_toy.shadow.model.sample import TokenBatch
from vllm_toy.text import printable
from vllm_toy.trace.parts import Method, PartFailure, PartList, Pass, RowSkip
from vllm_toy.trace.writer import Priority


def _add(counts: dict[str, int], name: str, count: int = 1) -> None:
    if count:
        counts[str(name)] = counts.get(name, 0) + count


class LiveResults:
    """The results of one worker's check of the whole model."""

    def __init__(
        self,
        checker: Checker,
        rank: int,
        method: Method | None,
        notes: tuple[str, ...] = (),
        noise: str | None = None,
    ) -> None:
        self._checker = checker
        self._status = checker.status
        self._rank = rank
        self._notes = notes
        self._list = PartList(method, notes=notes, noise=noise)
        self._status.references_wanted = int(method is not None)
        self._experts: dict[str, tuple[set[int], int]] = {}  # By part: those used, of how many.
        self._written: PartList | None = None
        self._announced: set[tuple[str, Verdict]] = set()
        self._write_list()

    def skip(self, skipped: Mapping[RowSkip, int]) -> None:
        """Count tokens that were left out, by reason."""
        with self._checker.counting:
            for reason, count in skipped.items():
                _add(self._status.part_skipped, reason, count)

    def set_running(self, is_running: bool) -> None:
        self._status.references = int(is_running)

    def give_up(self, reason: str, is_lost: bool) -> None:
        """Record why the whole model is not checked from now on.

        A check that `is_lost` bars a pass. One that was never supported is only listed.
        """
        self.set_running(False)
        self._status.references_wanted = self._status.references_lost = int(is_lost)
        method = self._list.method if is_lost else None
        self._list = dataclasses.replace(self._list, method=method, unchecked=reason)
        logger.warning("Shadow mode checks attention only, because %s.", printable(reason))
        self._write_list()

    def _write_list(self) -> None:
        if self._list != self._written:
            with self._checker.contained(), self._checker.writing() as writer:
                writer.write_parts(self._list)
                self._written = self._list

    def _share_of_experts(self, reply: JudgeReply) -> float | None:
        for part, (used, total) in reply.experts.items():
            self._experts.setdefault(part, (set(), total))[0].update(used)
        total = sum(count for _, count in self._experts.values())
        return sum(len(used) for used, _ in self._experts.values()) / total if total else None

    def add(
        self, batch: TokenBatch, reply: JudgeReply, outputs: dict[str, Tensor], width: int
    ) -> None:
        """Record one pass. `width` is the most requests in a step that its tokens are from."""
        self._list = dataclasses.replace(
            self._list,
            parts=reply.parts,
            notes=(*self._notes, *reply.notes),
            experts_used=self._share_of_experts(reply),
        )
        self._write_list()
        skipped = {RowSkip.ROUTER_TIE: reply.num_tied, RowSkip.AFTER_A_FAULT: reply.num_hidden}
        judged = Pass(
            tokens=tuple(batch.tokens),
            ratios=reply.ratios,
            failures=tuple(_failure(wrong, batch) for wrong in reply.wrong),
            skipped={reason.value: count for reason, count in skipped.items() if count},
            rank=self._rank,
            time=round(time.time(), 3),
            rows=reply.rows,
            batch=width,
            logit_error=reply.logit_error,
        )
        new = [x for x in judged.failures if (x.part, x.finding.verdict) not in self._announced]
        priority = Priority.FAILURE if judged.failures else Priority.ROUTINE
        is_written = False
        with self._checker.contained(), self._checker.writing() as writer:
            if outputs:
                data = safetensors.torch.save(outputs)
                judged.parity = writer.add_file("parts", data, Priority.ROUTINE)
                judged.parity_rows = tuple(batch.parity.values()) if judged.parity else ()
            is_written = writer.add_pass(judged, Priority.FIRST_FAILURE if new else priority)
        self.skip(skipped)
        self._count(judged, is_written)
        for failure in new:
            self._announce(failure)

    def _count(self, judged: Pass, is_written: bool) -> None:
        status = self._status
        num_judged = sum(ratio is not None for ratio in judged.ratios)
        with self._checker.counting:
            status.part_tokens += len(judged.tokens)
            status.part_unrecorded += not is_written
            _add(status.part_verdicts, Verdict.ROUNDING, num_judged - len(judged.failures))
            for failure in judged.failures:
                _add(status.part_verdicts, failure.finding.verdict)
                _add(status.part_causes, failure.finding.causes[0])

    def _announce(self, failure: PartFailure) -> None:
        self._announced.add((failure.part, failure.finding.verdict))
        if failure.finding.verdict == Verdict.BUG:
            part = printable(failure.part)
            logger.error("Shadow mode found a bug in %s.\n  %s", part, failure.finding)


def _failure(wrong: WrongPart, batch: TokenBatch) -> PartFailure:
    tokens = [batch.tokens[place] for place in wrong.tokens]
    phases = tuple(dict.fromkeys(token.phase for token in tokens))
    positions = spans(sorted({token.position for token in tokens}))
    evidence = (*wrong.finding.evidence, f"In {' and '.join(phases)}, at positions {positions}.")
    finding = dataclasses.replace(wrong.finding, evidence=evidence)
    requests = tuple(dict.fromkeys(token.request for token in tokens))
    return PartFailure(wrong.part, finding, requests, phases)
