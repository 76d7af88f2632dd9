"""A case in one file: ours in safetensors, or a user's in safetensors, `.npz` or `.pt`."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.finding import Numbering
from vllm_toy.oracle.keywords import as_keywords, keywords_of, parse_keywords
from vllm_toy.oracle.op import Case, Op
from vllm_toy.oracle.registry import op_named
from vllm_toy.trace import user_files
from vllm_toy.trace.schema import FORMAT_VERSION, Versioned, require_known_format, to_line

_METADATA_KEY = "vllm_toy"


@dataclass(frozen=True)
class _Header:
    """What our files keep in their metadata."""

    format_version: int
    stage: str  # The op's name.
    spec: dict[str, object]  # Its keywords that are not tensors.
    numbering: Numbering | None


class _File(NamedTuple):
    contents: object
    header: str | None = None


def to_bytes(case: Case) -> bytes:
    scalars = {name: x for name, x in as_keywords(case.spec).items() if not isinstance(x, Tensor)}
    header = _Header(FORMAT_VERSION, case.op.name, scalars, case.numbering)
    # safetensors refuses tensors that share memory.
    tensors = {name: x.contiguous().clone() for name, x in case.stored_tensors.items()}
    return safetensors.torch.save(tensors, {_METADATA_KEY: to_line(header).decode()})


def _open(path: Path) -> _File:
    match path.suffix.lower():
        case ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                metadata = file.metadata() or {}
            return _File(tensors, metadata.get(_METADATA_KEY))
        case ".npz":
            with np.load(path, allow_pickle=False) as archive:
                return _File(dict(archive))
        case ".pt" | ".pth":
            return _File(torch.load(path, map_location="cpu", weights_only=True))
    raise InputError("its name must end in .safetensors, .npz or .pt")


def _read(path: Path) -> _File:
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    try:
        return _open(path)
    except pickle.UnpicklingError:
        raise InputError(
            f"cannot read {path}: it is damaged, or holds objects that are unsafe to load; "
            "save a dict of plain tensors"
        ) from None
    except Exception as error:  # Each library has its own errors for damaged files.
        raise InputError(f"cannot read {path}: {str(error).partition('. ')[0]}") from None


def _decode(header: str, path: Path) -> _Header:
    import msgspec  # Writing does without it, and so does the parity suite on a bare machine.

    try:
        require_known_format(path, msgspec.json.decode(header, type=Versioned))
        return msgspec.json.decode(header, type=_Header)
    except msgspec.MsgspecError as error:
        raise InputError(f"{path} has a damaged description: {error}") from None


def _case(
    op: Op, tensors: Mapping[str, Tensor], scalars: Mapping[str, object], first: Numbering | None
) -> Case:
    keywords = keywords_of(op.spec_type)
    in_spec = {name: x for name, x in tensors.items() if name in keywords}
    own = {name: x for name, x in tensors.items() if name not in keywords}
    return Case(op, own, parse_keywords(op.spec_type, {**in_spec, **scalars}), first)


def load_case(path: Path, overrides: Mapping[str, object] | None = None) -> Case:
    """`overrides` are keywords that take the place of the file's."""
    overrides = overrides or {}
    contents, stored_header = _read(path)
    if not isinstance(contents, Mapping):
        raise InputError(f"{path} holds a {type(contents).__name__}, not a dict of named tensors")
    if stored_header is None:
        tensors = user_files.tensors_in(contents, path)
        return _case(ATTENTION, tensors, {**user_files.scalars_in(contents), **overrides}, None)
    header = _decode(stored_header, path)
    return _case(op_named(header.stage), contents, {**header.spec, **overrides}, header.numbering)
