"""Cuts the case of one part on one request out of the tapes."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from vllm_toy.oracle.op import Case
from vllm_toy.oracle.parts.layout import AT_LOGITS, Kind, PartId, Point, parent_of
from vllm_toy.oracle.parts.op import PART
from vllm_toy.oracle.parts.reference import Reference
from vllm_toy.oracle.parts.rows import Rows
from vllm_toy.oracle.parts.source import Source
from vllm_toy.oracle.parts.spec import PartSpec, pack, pack_inner, pack_sizes
from vllm_toy.oracle.parts.subject import Subject
from vllm_toy.trace import case_files
from vllm_toy.verify.guide import TapeGuide


def case_of(
    reference: Reference,
    subject: Subject,
    guide: TapeGuide,
    met: Sequence[Point],
    part: PartId,
    point: Point,
    rows: Rows,
) -> Case[PartSpec]:
    """`rows` are those to judge, of one rank. `met` are the points that both sides had."""
    rank = int(rows.rank[0])
    earlier = list(met[: met.index(point)])
    held = {x: guide.held(x) for x in _needed(reference, earlier, part)}
    if point == AT_LOGITS:
        is_judged = torch.isin(subject.scores.positions, rows.position)
    else:
        held[point] = guide.held(point, rank)
        is_judged = torch.isin(torch.arange(len(held[point])), rows.position)
    spec = PartSpec(
        source=_as_saved(reference.checkpoint.source),
        formats=reference.formats,
        part=part.name,
        kind=part.kind,
        point=str(point),
        layers=_layers_to_run(reference, part, point),
        prompt_length=subject.prompt_length,
        rank=rank,
        world_size=guide.world_size,
    )
    tensors = pack(subject, {x: _narrowed(t) for x, t in held.items()}, is_judged)
    inner = guide.inner(part.name, len(is_judged))
    tensors |= pack_inner({slot: _narrowed(x) for slot, x in inner.items()})
    return Case(PART, tensors | pack_sizes(rows.size), spec)


def save_case(case: Case[PartSpec], folder: Path) -> Path:
    """Under a new name, so that no earlier case is lost. Only its owner may read it."""
    folder.mkdir(parents=True, exist_ok=True)
    prefix = re.sub(r"[^\w.]", "_", case.spec.part) + "-"
    with tempfile.NamedTemporaryFile(
        dir=folder, prefix=prefix, suffix=".safetensors", delete=False
    ) as file:
        file.write(case_files.to_bytes(case))
    return Path(file.name)


def _as_saved(source: Source) -> Source:
    """Whoever replays the case decides whether code may run, and where files go."""
    folder = Path(source.model)
    model = str(folder.resolve()) if folder.is_dir() else source.model
    return replace(source, model=model, trust_remote_code=False, download_dir=None)


def _needed(reference: Reference, earlier: list[Point], part: PartId) -> list[Point]:
    """The points whose tensors lead to this one."""
    if part.kind == Kind.PROJECTOR:  # It may read any of the tower's layers.
        return [x for x in earlier if x.is_output and parent_of(x.module) not in reference.layers]
    if part.kind == Kind.GLUE or part.kind == Kind.LAYER:
        in_layer = [x for x in earlier if part.layer in (x.module, parent_of(x.module))]
        return in_layer or earlier[-1:]
    return earlier[-1:]


def _layers_to_run(reference: Reference, part: PartId, point: Point) -> tuple[str, ...]:
    """The part's own, and the one where its result shows, as an embedding's does in the first."""
    named = (part.layer, point.module, parent_of(point.module))
    return tuple(x for x in reference.layers if x in named or parent_of(x) == part.name)


def _narrowed(x: Tensor) -> Tensor:
    """In 16 bits if that loses nothing."""
    exact = (x.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((narrow for narrow in exact if torch.equal(narrow.float(), x)), x)
