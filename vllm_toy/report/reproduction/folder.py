"""Writes the folder. Text goes into its JSON, and never into its script."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path

import safetensors.torch

from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import Finding, Location, Numbering, Verdict
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.registry import OPS
from vllm_toy.report.reproduction.extracts import Extract, attention_extract, rope_extract
from vllm_toy.text import printable
from vllm_toy.trace.schema import FAILURES

SCRIPT = "reproduce.py"
# By op. Each has a script of the op's name.
EXTRACTS: dict[str, Callable[[Case, Location], Extract]] = {
    "attention": attention_extract,
    "rope": rope_extract,
}


def require_reproducible(case: Case) -> None:
    if case.op.name not in EXTRACTS:
        raise InputError(
            f"only attention and RoPE can be put into a script, and this is a "
            f"{OPS[case.op.name].label} case; vllm-toy check replays it"
        )


def write_reproduction(
    case: Case, finding: Finding, folder: Path, origin: Sequence[str] = ()
) -> None:
    """`finding` is the case's own. `origin` says where it was found, and is sent along."""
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
    """Whole or not at all, and private to its owner."""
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
