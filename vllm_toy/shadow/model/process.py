"""The reference's process, which judges one worker's tokens until that worker hangs up."""

import contextlib
import dataclasses
import gc
import sys
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from vllm_toy.errors import ToyError
from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.live.judging import JudgedSample, LiveJudge
from vllm_toy.oracle.modules.sample import Sample
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.layout import EngineModules, PartId
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.source import NoReference, OwnError
from vllm_toy.shadow.model.messages import (
    JudgeReply,
    JudgeRequest,
    ReferenceSetup,
    WrongPart,
    receive,
    send,
)
from vllm_toy.trace.parts import PARITY_LOGITS, ListedPart

_PARITY_COLUMNS = 256
_KEPT_SHARE = 0.25  # A model stays in memory if it takes no more of the cap.
_WITH_STATE = "it depends on a request's earlier tokens; `vllm-toy verify` checks it"
_DYNAMIC_ROPE = (
    "Q and K are left out, because vLLM and transformers scale dynamic RoPE differently."
)


def _build(setup: ReferenceSetup) -> ReferenceModel:
    """Build the reference within the memory cap, and run one token through it."""
    reference = ReferenceModel(Checkpoint(setup.source), setup.formats)
    peak = reference.peak_weight_bytes()
    if peak > setup.max_memory:
        raise NoReference(
            f"one layer takes {peak / 2**30:.2f} GiB in float32, which is more than "
            "--toy-shadow-max-memory allows"
        )
    decoder = reference.modules.stacks[reference.modules.decoder]
    if 4 * sum(x.numel() for x in decoder.parameters()) <= _KEPT_SHARE * setup.max_memory:
        reference.weights.keep_layers()
    # A refusal after this counts as a check that was lost.
    LiveJudge(reference, setup.engine or EngineModules("", [], set(), [])).warm_up()
    return reference


def _set_up(connection: Connection) -> tuple[ReferenceSetup, ReferenceModel]:
    """Wait for the whole setup, and build the reference meanwhile if a part of it comes first."""
    first, _ = receive(connection, ReferenceSetup)
    if first.engine is not None:
        return first, _build(first)
    reference = None
    with contextlib.suppress(Exception):  # Nobody listens yet, and a second try meets it again.
        reference = _build(first)
    setup, _ = receive(connection, ReferenceSetup)
    if reference is None or dataclasses.replace(setup, engine=None, scales={}) != first:
        del reference
        gc.collect()  # Two references might not fit.
        return setup, _build(setup)
    return setup, reference


class _Responder:
    """Judges each batch of tokens, and words the result as a `JudgeReply`."""

    def __init__(self, setup: ReferenceSetup, reference: ReferenceModel) -> None:
        assert setup.engine is not None
        self._judge = LiveJudge(reference, setup.engine)
        self._scales = setup.scales
        self._ever_judged: set[PartId] = set()

    def reply(
        self, request: JudgeRequest, tensors: dict[str, Tensor]
    ) -> tuple[JudgeReply, dict[str, Tensor]]:
        sample = Sample(tensors, request.called, self._scales)
        judged = self._judge.judge(sample)
        self._ever_judged.update(judged.by_part)
        parts = list(judged.replay.attribution.parts)
        checks = [judged.by_part.get(part) for part in parts]
        reply = JudgeReply(
            parts=tuple(self._listed(part, judged) for part in parts),
            notes=self._notes(),
            ratios=tuple(None if x is None else round(x.ratio, 3) for x in checks),
            rows=tuple(0 if x is None else x.rows for x in checks),
            wrong=tuple(WrongPart(x.part.name, x.finding, x.tokens) for x in judged.failures),
            num_tied=judged.num_tied,
            num_hidden=judged.num_hidden,
            logit_error=judged.output_error,
            experts=judged.experts,
        )
        return reply, _outputs(sample, judged, request.kept) if request.kept else {}

    def _listed(self, part: PartId, judged: JudgedSample) -> ListedPart:
        has_state = part in judged.replay.uncomputed and part not in self._ever_judged
        return ListedPart(
            part.name, part.kind.value, part.layer, _WITH_STATE if has_state else None
        )

    def _notes(self) -> tuple[str, ...]:
        notes = [_DYNAMIC_ROPE] if self._judge.left_out else []
        unshared = sorted({point.module for point in self._judge.unshared})
        if unshared:
            notes.append(
                f"The engine draws other lines than transformers around {len(unshared)} parts, "
                f"such as {unshared[0]}, so they are judged with what follows them."
            )
        return tuple(notes)


def _outputs(sample: Sample, judged: JudgedSample, kept: list[int]) -> dict[str, Tensor]:
    """Return the parts' outputs for the `kept` tokens, which `diff` compares between machines.

    The columns of the logits are the same on every machine, and say nothing of the tokens.
    """
    comparisons = [x for x in judged.replay.comparisons if x.is_forced and x.point.is_output]
    outputs = {x.point.module: x.got[kept] for x in comparisons}
    logits = sample.tensors.get(keys.LOGITS)
    if logits is not None:
        columns = torch.linspace(0, logits.shape[1] - 1, _PARITY_COLUMNS).long()
        has_logits = sample.tensors[keys.HAS_LOGITS][kept, None]
        outputs[PARITY_LOGITS] = logits[kept][:, columns].float().where(has_logits, torch.nan)
    return outputs


def _serve(connection: Connection) -> None:
    try:
        responder = _Responder(*_set_up(connection))
        gc.freeze()  # Or a full collection would cost more than a pass.
        send(connection, JudgeReply(), {})
        while True:
            send(connection, *responder.reply(*receive(connection, JudgeRequest)))
    except ToyError as error:
        refusal = JudgeReply(refusal=str(error), is_own_error=isinstance(error, OwnError))
        send(connection, refusal, {})


def main() -> None:
    gc.freeze()
    gc.enable()  # It was off during the imports.
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
