"""A model's part as an op, so that its cases are saved and replayed like any other.

A case from a file may be damaged or meant for another checkpoint, so it is checked first.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.modules.case import (
    PartSpec,
    held_in,
    inner_in,
    inputs_in,
    judged_in,
    logprobs_in,
    sizes_in,
)
from vllm_toy.oracle.modules.examination import Examination
from vllm_toy.oracle.modules.row_errors import RowErrors
from vllm_toy.oracle.op import Case, Op, Progress
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.layout import AT_LOGITS, PartKind, Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import Roundings
from vllm_toy.reference.source import NoReference

# Two machines' float32 agree far better, and two checkpoints far worse.
_SAME_SIZE = 1e-4


class _Part(Op[PartSpec]):
    name = "part"
    spec_type = PartSpec

    def judge(self, case: Case[PartSpec], progress: Progress | None) -> Finding:
        _require_whole(case)
        try:
            reference = ReferenceModel(Checkpoint(case.spec.source), case.spec.formats)
            _require_parts(case, reference)
            examination = Examination(reference, case.tensors, case.spec)
            examined = examination.run()
        except NoReference as error:
            return Finding(Verdict.UNCHECKED, evidence=(f"There is no reference: {error}.",))
        _require_same_reference(case, examined.errors)
        return examination.finding(examined)

    def case_format(self, spec: PartSpec) -> int:
        return 2


PART = _Part()


def located(case: Case[PartSpec], model: str | None, trust_remote_code: bool) -> Case[PartSpec]:
    """Return the case with the checkpoint and the trust that the user states, not the file."""
    source = case.spec.source
    if trust_remote_code and model is None:
        raise InputError(
            "--trust-remote-code needs --model, so that you and not the case say whose code runs"
        )
    if model is not None:
        revision = None if Path(model).is_dir() else source.revision
        source = replace(source, model=model, revision=revision)
    elif Path(source.model).is_absolute() and not Path(source.model).is_dir():
        raise InputError(f"its checkpoint is no longer in {source.model}; give it with --model")
    if trust_remote_code:
        overrides = {name: x for name, x in source.overrides.items() if name != "auto_map"}
        source = replace(source, trust_remote_code=True, config_path=None, overrides=overrides)
    return replace(case, spec=replace(case.spec, source=source))


def _require_whole(case: Case[PartSpec]) -> None:
    flaw = next(_flaws(case.tensors, case.spec), None)
    if flaw is not None:
        raise InputError(f"the case is damaged: {flaw}")


def _flaws(tensors: Mapping[str, Tensor], spec: PartSpec) -> Iterator[str]:
    if not spec.source.model or not spec.part or not spec.point or spec.kind not in list(PartKind):
        yield "it does not name a checkpoint and a part of it"
    try:
        Roundings.of(spec.formats)
        getattr(torch, spec.formats.dtype)
    except (KeyError, AttributeError):
        yield "it names a number format that is unknown"
    positions, ids, logprobs = logprobs_in(tensors)
    token_ids = inputs_in(tensors)["input_ids"]
    if token_ids.ndim != 2 or token_ids.dtype != torch.long or not token_ids.numel():
        yield "its tokens are not a row of ids"
    are_whole = positions.dtype == ids.dtype == torch.long and positions.ndim == 1
    are_alike = ids.ndim == 2 and ids.shape == logprobs.shape
    if not are_whole or not are_alike or len(ids) != len(positions):
        yield "its logprobs do not fit their tokens"
    if ((positions < 0) | (positions >= token_ids.shape[1])).any():
        yield "it has logprobs at positions beyond its tokens"

    held = held_in(tensors)
    point = Point.parse(spec.point)
    if any(x.ndim != 2 or not x.is_floating_point() for x in held.values()):
        yield "the device's tensors are not rows of numbers"
    if any(x.ndim != 3 or not x.is_floating_point() for x in inner_in(tensors).values()):
        yield "the attention kernel's tensors are not rows of numbers for each rank"
    if point != AT_LOGITS and point not in held:
        yield "it lacks the part's output"
    num_rows = len(positions if point == AT_LOGITS else held[point])
    is_judged = judged_in(tensors)
    if is_judged.dtype != torch.bool or is_judged.shape != (num_rows,):
        yield "it does not say of each row whether to judge it"
    sizes = sizes_in(tensors)
    if sizes is None or sizes.shape != (int(is_judged.sum()),):
        yield "it lacks the sizes of the right rows"


def _require_parts(case: Case[PartSpec], reference: ReferenceModel) -> None:
    spec = case.spec
    modules = {path for path, _ in reference.model.named_modules()} | {AT_LOGITS.module}
    lacking = [path for path in spec.layers if path not in reference.modules.layers]
    lacking += [path for path in (spec.part, Point.parse(spec.point).module) if path not in modules]
    if lacking:
        raise _mismatch(case, f"it has no {lacking[0]}")
    token_ids = inputs_in(case.tensors)["input_ids"][0]
    ids = torch.cat([token_ids, logprobs_in(case.tensors).ids.flatten()])
    if ids.min() < 0 or ids.max() >= len(reference.model.get_input_embeddings().weight):
        raise _mismatch(case, "its vocabulary lacks some of the tokens")


def _require_same_reference(case: Case[PartSpec], errors: RowErrors) -> None:
    """Refuse other weights than the case's, against which a sound device would be blamed."""
    sizes = sizes_in(case.tensors)
    assert sizes is not None
    is_same = sizes.shape == errors.size.shape
    if is_same and len(sizes):
        is_same = bool(((errors.size - sizes).abs() - _SAME_SIZE * sizes).median() <= 0)
    if not is_same:
        raise _mismatch(case, f"its {case.spec.part} gives other values than when that was saved")


def _mismatch(case: Case[PartSpec], why: str) -> InputError:
    return InputError(f"{case.spec.source.model} is not the case's checkpoint: {why}")
