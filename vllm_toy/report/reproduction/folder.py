"""Cuts a case down to one head and a few rows, and writes it beside a script of its op.

Text goes into the folder's JSON, and never into its script.
"""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import as_keywords
from vllm_toy.oracle.attention.call import (
    AttentionCall,
    build_call,
    chosen_rows,
    read_lse,
    read_output,
)
from vllm_toy.oracle.attention.op import ATTENTION_TENSORS
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.attention.ragged_call import build_ragged_call
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Finding, Location, Numbering, Verdict
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.registry import OPS
from vllm_toy.oracle.rope.exact import rotation_of
from vllm_toy.oracle.rope.op import ROPE_TENSORS
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.text import printable
from vllm_toy.trace.schema import FAILURES

SCRIPT = "reproduce.py"
_ROWS = 16


def require_reproducible(case: Case) -> None:
    if case.op.name not in EXTRACTS:
        raise InputError(
            f"only attention and RoPE can be put into a script, and this is a "
            f"{OPS[case.op.name].label} case; vllm-toy check replays it"
        )


def write_reproduction(
    case: Case, finding: Finding, folder: Path, origin: Sequence[str] = ()
) -> None:
    """Write the folder for a case and its own finding. `origin` says where it was found."""
    if finding.verdict not in FAILURES or finding.worst is None:
        state = "within rounding" if finding.verdict == Verdict.ROUNDING else finding.verdict
        raise InputError(f"there is no wrong row to reproduce: this case is {state}")
    first = case.numbering or Numbering()
    worst = finding.worst
    cell = Location(worst.batch, worst.head - first.head, worst.row - first.row)
    extract = EXTRACTS[case.op.name](case, cell)
    kept = f"This folder holds head {worst.head}, around row {worst.row}."
    lines = [*origin, *str(finding).split("\n"), kept, *extract.notes]
    described = {
        "description": [printable(line.strip()) for line in lines],
        "first_row": first.row + extract.first_row,
        "spec": extract.spec,
    }
    # A copy of each, or a view would take along the rows around it.
    tensors = {name: x.contiguous().clone() for name, x in extract.tensors.items()}
    contents = {
        SCRIPT: (files(f"{__package__}.scripts") / f"{case.op.name}.py").read_bytes(),
        "case.json": json.dumps(described, indent=2).encode() + b"\n",
        "tensors.safetensors": safetensors.torch.save(tensors),
    }
    _write_folder(folder, contents)


def _write_folder(folder: Path, contents: dict[str, bytes]) -> None:
    """Write a folder whole or not at all, and private to its owner."""
    draft = None
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is in the way; name a new folder with --out")
        folder = folder.resolve()
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".reproduction-", dir=folder.parent))
        for name, data in contents.items():
            (draft / name).touch(mode=0o600)
            (draft / name).write_bytes(data)
        if folder.exists():  # It may be the working directory.
            for name in contents:
                os.replace(draft / name, folder / name)
        else:
            os.replace(draft, folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from None
    finally:
        if draft is not None:
            shutil.rmtree(draft, ignore_errors=True)


@dataclass(frozen=True)
class Extract:
    tensors: dict[str, Tensor]
    spec: dict[str, object]
    first_row: int = 0  # The row of the case from which the tensor `rows` counts.
    notes: tuple[str, ...] = ()  # How the tensors differ from those that the kernel received.


@dataclass(frozen=True)
class _PlainCall:
    """A call, or one sequence of a packed or paged call."""

    call: AttentionCall
    batch: int
    first_row: int
    rows: Tensor  # Those that were checked, from `first_row`.
    output: Tensor  # [B, H, L, Dv]
    lse: Tensor | None  # [B, H, L]


def _nearest(rows: Tensor, row: int) -> Tensor:
    """Some of the ascending `rows` around `row`."""
    return rows[(rows - row).abs().argsort(stable=True)[:_ROWS]].sort().values


def _pick(x: Tensor, rows: Tensor) -> Tensor:
    """Select rows one by one, since torch cannot index float8 with a tensor."""
    return torch.stack([x[row] for row in rows.tolist()])


def _plain_call(case: Case[AttentionSpec], cell: Location) -> _PlainCall:
    query, key, value, output = case.pick(*ATTENTION_TENSORS)
    spec = case.spec
    lse = None
    if not spec.is_ragged:
        call = build_call(query, key, value, spec)
        output = call.read_output(output)
        if spec.lse is not None:
            lse = read_lse(spec.lse, output.shape[:3], call.layout)
        return _PlainCall(call, cell.batch, 0, call.rows_to_check(), output, lse)

    ragged = build_ragged_call(query, key, value, spec)
    sequences = ragged.sequences(torch.tensor([cell.row]))
    sequence = next(each for each in sequences if each.place.batch == cell.batch)
    place = sequence.place
    output = read_output(output, ragged.output_shape, ragged.layout)
    if spec.lse is not None:
        lse = place.of(read_lse(spec.lse, output.shape[:3], ragged.layout))
    rows = place.own_rows(chosen_rows(spec, ragged.row_runs))
    return _PlainCall(sequence.call, 0, place.first_row, rows, place.of(output), lse)


def _settings(problem: Problem, batch: int, head: int) -> dict[str, object]:
    before = None if problem.window is None else problem.window - 1
    sink = -math.inf if problem.sinks is None else float(problem.sinks[head])
    slopes = problem.alibi_slopes
    settings = {
        "scale": problem.scale,
        "is_causal": problem.is_causal,
        "query_offset": problem.query_offset,
        "keys_before": before,
        "keys_after": None if problem.is_causal else problem.lookahead or before,
        "softcap": problem.softcap,
        "sink": None if sink == -math.inf else sink,
        "alibi_slope": None if slopes is None else float(slopes[batch, head]),
    }
    return {name: value for name, value in settings.items() if value is not None}


def _attention_notes(spec: AttentionSpec) -> tuple[str, ...]:
    notes = {
        "The keys are those of one sequence, gathered in order.": spec.is_ragged,
        "The keys and values are already multiplied by their scales.": (
            spec.k_scale is not None or spec.v_scale is not None or spec.history_is_quantised
        ),
        "The compressed keys and values follow the others.": spec.compressed_key is not None,
        "The keys and values are those that the kernel should have found in its cache.": (
            spec.cached_key is not None or spec.listed_key is not None
        ),
    }
    return tuple(note for note, applies in notes.items() if applies)


def attention_extract(case: Case[AttentionSpec], cell: Location) -> Extract:
    """Cut out the head and the rows around `cell`, which counts within the case."""
    if case.spec.has_functions:
        raise InputError("a mask_mod or score_mod function cannot be put into a script")
    plain = _plain_call(case, cell)
    problem = plain.call.problem
    batch = plain.batch
    kv_head = int(problem.kv_heads[cell.head])
    rows = _nearest(plain.rows, cell.row - plain.first_row)
    tensors = {
        "query": _pick(problem.query[batch, cell.head], rows),
        "key": problem.key[batch, kv_head],
        "value": problem.value[batch, kv_head],
        "got": _pick(plain.output[batch, cell.head], rows),
        "rows": rows,
    }
    if plain.lse is not None:
        tensors["got_lse"] = _pick(plain.lse[batch, cell.head], rows)
    if isinstance(problem.attn_mask, Tensor):
        by_head = problem.attn_mask[batch].expand(problem.num_heads, -1, -1)
        tensors["attn_mask"] = _pick(by_head[cell.head], rows)
    if problem.seq_lens is not None:
        tensors["seq_lens"] = torch.tensor(problem.seq_lens)
    if problem.key_indices is not None:
        tensors["key_indices"] = problem.key_indices[batch, rows]
    if plain.call.inverse_rope is not None:
        tensors["inverse_rope"] = plain.call.inverse_rope[batch, 0, rows]
    settings = _settings(problem, batch, cell.head)
    return Extract(tensors, settings, plain.first_row, _attention_notes(case.spec))


def rope_extract(case: Case[RopeSpec], cell: Location) -> Extract:
    """Cut out the head and the rows around `cell`, which counts within the case."""
    query, key, got_query, got_key = (
        x.reshape(-1, *x.shape[-3:])[cell.batch] for x in case.pick(*ROPE_TENSORS)
    )
    num_rows, num_heads, head_size = query.shape
    kv_head = cell.head * key.shape[1] // num_heads
    rotation = rotation_of(case.spec, num_rows, head_size)
    rows = _nearest(torch.arange(num_rows), cell.row)
    tensors = {
        "query": _pick(query[:, cell.head], rows),
        "key": _pick(key[:, kv_head], rows),
        "got_query": _pick(got_query[:, cell.head], rows),
        "got_key": _pick(got_key[:, kv_head], rows),
        "positions": rotation.positions[rows],
        "frequencies": rotation.frequencies,
        "axes": rotation.axes,
        "rows": rows,
    }
    stated = as_keywords(case.spec)
    settings = {name: x for name, x in stated.items() if name not in ("positions", "inv_freq")}
    return Extract(tensors, {**settings, "gain": rotation.gain})


# By op. Each has a script of the op's name.
EXTRACTS: dict[str, Callable[[Case, Location], Extract]] = {
    "attention": attention_extract,
    "rope": rope_extract,
}
