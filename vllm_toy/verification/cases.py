"""Cuts the case of one part on one request out of the tapes."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from vllm_toy.oracle.modules.batch import Subject
from vllm_toy.oracle.modules.case import PartSpec, pack, pack_inner, pack_sizes
from vllm_toy.oracle.modules.op import PART
from vllm_toy.oracle.modules.row_errors import Rows
from vllm_toy.oracle.op import Case
from vllm_toy.reference.layout import AT_LOGITS, PartId, PartKind, Point, parent_of, router_of
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.source import Source
from vllm_toy.trace import case_files
from vllm_toy.verification.guide import TapeGuide


def case_of(
    reference: ReferenceModel,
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
    needed = _needed(reference, earlier, part, point)
    layers = _layers_to_run(reference, part, [*needed, point])
    feeding = _feeding(reference, layers)
    needed += [x for x in earlier if _layer_of(reference, x) in feeding and not x.is_output]
    held = {x: guide.held(x) for x in needed}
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
        layers=tuple(x for x in reference.layers if x in feeding or x in layers),
        prompt_length=subject.prompt_length,
        rank=rank,
        world_size=guide.world_size,
    )
    tensors = pack(subject, {x: _narrowed(t) for x, t in held.items()}, is_judged)
    inner = guide.inner(part.name, len(is_judged), point.turn)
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


def _layer_of(reference: ReferenceModel, point: Point) -> str | None:
    return next((x for x in (point.module, parent_of(point.module)) if x in reference.layers), None)


def _needed(
    reference: ReferenceModel, earlier: list[Point], part: PartId, point: Point
) -> list[Point]:
    """The points whose tensors lead to this one."""
    between_layers = [x for x in earlier if parent_of(x.module) not in reference.layers]
    if part.kind == PartKind.PROJECTOR:  # It may read any of the tower's layers.
        return [x for x in between_layers if x.is_output]
    layer = reference.layers.get(part.layer or "")
    has_router_apart = part.kind == PartKind.EXPERTS and layer is not None and router_of(layer)
    if earlier[-1:] == [point._replace(is_output=False)] and not has_router_apart:
        return earlier[-1:]
    # Back to where the device's tensor was the whole stream.
    needed = earlier[earlier.index(between_layers[-1]) :] if between_layers else list(earlier)
    is_looped = any(x.turn for x in (*earlier, point))
    if is_looped and needed and needed[0].is_output:
        # A loop's input may add up the results of any earlier layers.
        return [x for x in between_layers if x.is_output and x not in needed] + needed
    return needed


def _layers_to_run(reference: ReferenceModel, part: PartId, points: Sequence[Point]) -> list[str]:
    """The part's own, and those that the points lie in. A skipped layer still gives its output."""
    *before, last = points
    inside = [x for x in before if not (x.is_output and x.module in reference.layers)]
    named = {part.layer, *(_layer_of(reference, x) for x in (*inside, last))}
    return [x for x in reference.layers if x in named or parent_of(x) == part.name]


def _feeding(reference: ReferenceModel, layers: Sequence[str]) -> set[str]:
    """Earlier layers that leave something for later ones, such as shared keys and values."""
    order = list(reference.layers)
    return reference.feeding.intersection(order[: order.index(layers[-1])] if layers else ())


def _narrowed(x: Tensor) -> Tensor:
    """In 16 bits if that loses nothing."""
    exact = (x.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((narrow for narrow in exact if torch.equal(narrow.float(), x)), x)
