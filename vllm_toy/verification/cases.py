"""Cuts the case of one part on one request out of the recordings, and saves it."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from vllm_toy.oracle.modules.batch import Batch
from vllm_toy.oracle.modules.case import PartSpec, pack, pack_inner, pack_sizes
from vllm_toy.oracle.modules.op import PART
from vllm_toy.oracle.modules.row_errors import RowErrors
from vllm_toy.oracle.op import Case
from vllm_toy.reference.layout import PartId, PartKind, Point, parent_of, router_of
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.module_map import ModuleMap
from vllm_toy.reference.source import Source
from vllm_toy.trace import case_files
from vllm_toy.verification.recorded import RecordedActivations


def case_of(
    reference: ReferenceModel,
    batch: Batch,
    recorded: RecordedActivations,
    compared: Sequence[Point],
    part: PartId,
    point: Point,
    errors: RowErrors,
) -> Case[PartSpec]:
    """Return the case that judges the rows of `errors`, which are one rank's.

    `compared` are the points that both sides had, in order.
    """
    modules = reference.modules
    rank = int(errors.rank[0])
    earlier = list(compared[: compared.index(point)])
    needed = _needed(modules, earlier, part, point)
    layers = _layers_to_run(modules, part, [*needed, point])
    if part.kind == PartKind.PROJECTOR:
        layers = _with_unseen_towers(modules, layers, earlier)
    feeding = _feeding(reference, layers)
    needed += [x for x in earlier if modules.layer_of(x.module) in feeding and not x.is_output]
    held = {x: recorded.held(x) for x in needed}
    if point == reference.output_point:
        is_judged = torch.isin(batch.outputs.positions, errors.position)
    else:
        held[point] = recorded.held(point, rank)
        is_judged = torch.isin(torch.arange(len(held[point])), errors.position)
    spec = PartSpec(
        source=_as_saved(reference.checkpoint.source),
        formats=reference.formats,
        part=part.name,
        kind=part.kind,
        point=str(point),
        layers=tuple(x for x in modules.layers if x in feeding or x in layers),
        prompt_length=batch.prompt_length,
        rank=rank,
        world_size=recorded.world_size,
    )
    tensors = pack(batch, {x: _narrowed(t) for x, t in held.items()}, is_judged)
    inner = recorded.inner(part.name, len(is_judged), point.turn)
    tensors |= pack_inner({slot: _narrowed(x) for slot, x in inner.items()})
    return Case(PART, tensors | pack_sizes(errors.size), spec)


def save_case(case: Case, part: str, folder: Path) -> tuple[str | None, list[str]]:
    """Write the case to a new file that only its owner may read.

    Return the file's path, or else a sentence for the evidence.
    """
    prefix = re.sub(r"[^\w.]", "_", part) + "-"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(
            dir=folder, prefix=prefix, suffix=".safetensors", delete=False
        ) as file:
            file.write(case_files.to_bytes(case))
    except OSError as error:
        return None, [f"Its case could not be saved: {error.strerror or error}."]
    return file.name, []


def _as_saved(source: Source) -> Source:
    """Drop what only the reader of a case may decide: whether code runs, and where files go."""
    folder = Path(source.model)
    model = str(folder.resolve()) if folder.is_dir() else source.model
    return replace(source, model=model, trust_remote_code=False, download_dir=None)


def _needed(modules: ModuleMap, earlier: list[Point], part: PartId, point: Point) -> list[Point]:
    """Return the points whose tensors lead to this one."""
    between_layers = [x for x in earlier if parent_of(x.module) not in modules.layers]
    if part.kind == PartKind.PROJECTOR:  # It may read any of the tower's layers.
        return [x for x in between_layers if x.is_output]
    layer = modules.layers.get(part.layer or "")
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


def _layers_to_run(modules: ModuleMap, part: PartId, points: Sequence[Point]) -> list[str]:
    """Return the part's layers, and those of the points. A skipped one still gives its output."""
    *before, last = points
    inside = [x for x in before if not (x.is_output and x.module in modules.layers)]
    named = {part.layer, *(modules.layer_of(x.module) for x in (*inside, last))}
    return [x for x in modules.layers if x in named or parent_of(x) == part.name]


def _with_unseen_towers(
    modules: ModuleMap, layers: Sequence[str], compared: Sequence[Point]
) -> list[str]:
    """Add the towers' layers whose result the device did not show, so that it must be computed."""
    unseen = {x for x in modules.layers if not modules.has_tokens(x)}
    unseen -= {x.module for x in compared if x.is_output}
    return [x for x in modules.layers if x in layers or x in unseen]


def _feeding(reference: ReferenceModel, layers: Sequence[str]) -> set[str]:
    """Return the earlier layers that leave something for these, such as shared keys and values."""
    order = list(reference.modules.layers)
    return reference.feeding.intersection(order[: order.index(layers[-1])] if layers else ())


def _narrowed(x: Tensor) -> Tensor:
    """Return `x` in 16 bits if that loses nothing."""
    exact = (x.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((narrow for narrow in exact if torch.equal(narrow.float(), x)), x)
