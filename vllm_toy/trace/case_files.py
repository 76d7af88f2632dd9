"""A case in one file: ours in safetensors, or a user's in safetensors, `.npz` or `.pt`."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Collection, Mapping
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
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.registry import OPS, op_named
from vllm_toy.trace import user_files, user_specs
from vllm_toy.trace.schema import NEWEST_CASE_FORMAT, Versioned, require_known_format, to_line

_METADATA_KEY = "vllm_toy"
_REFUSED_BY_TORCH = re.compile(r"GLOBAL ([\w.]+)")


@dataclass(frozen=True)
class _Header:
    """What our files keep in their metadata."""

    format_version: int
    stage: str  # The op's name.
    spec: dict[str, object]  # Its keywords that are not tensors.
    numbering: Numbering | None


class _File(NamedTuple):
    contents: object
    metadata: Mapping[str, str] = {}


class OpenedCase(NamedTuple):
    case: Case
    unread: list[str]  # The file's entries that the case does not use.


def to_bytes(case: Case) -> bytes:
    scalars = {name: x for name, x in as_keywords(case.spec).items() if not isinstance(x, Tensor)}
    header = _Header(case.op.case_format(case.spec), case.op.name, scalars, case.numbering)
    # safetensors refuses tensors that share memory.
    tensors = {name: x.contiguous().clone() for name, x in case.stored_tensors.items()}
    return safetensors.torch.save(tensors, {_METADATA_KEY: to_line(header).decode()})


def _open(path: Path) -> _File:
    match path.suffix.lower():
        case ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                metadata = file.metadata() or {}
            return _File(tensors, metadata)
        case ".npz":
            if not zipfile.is_zipfile(path):
                raise InputError("it is cut short, or was not written by numpy.savez")
            with np.load(path, allow_pickle=False) as archive:
                return _File({name: _array(archive, name) for name in archive})
        case ".pt" | ".pth":
            return _File(_unpickled(path))
    raise InputError("its name must end in .safetensors, .npz or .pt")


def _array(archive: Mapping[str, np.ndarray], name: str) -> np.ndarray | Tensor:
    try:
        array = archive[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"{name!r} is a Python object, such as None or a dict, which is unsafe to load; "
            "leave it out, or save it as JSON text"
        ) from None
    # NumPy saves JAX's bfloat16 as pairs of bytes without a type.
    if isinstance(array, np.ndarray) and array.dtype == "V2":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return array


def _unpickled(path: Path) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):  # They come before our own error.
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        refused = _REFUSED_BY_TORCH.search(str(error))
    if refused is None:
        problem = "it is damaged, or holds objects that are unsafe to load"
    elif refused[1].startswith("numpy"):
        problem = "it holds a NumPy number or array, which is unsafe to load"
    else:
        problem = f"it needs {refused[1]}, which is unsafe to load"
    raise InputError(
        f"{problem}; save a dict of tensors and Python numbers, with torch.save's defaults"
    )


def _read(path: Path) -> _File:
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    try:
        return _open(path)
    except safetensors.SafetensorError as error:
        raise InputError(
            f"cannot read {path}: it is cut short, or is no safetensors file ({error})"
        ) from None
    except Exception as error:  # Each library has its own errors for damaged files.
        raise InputError(f"cannot read {path}: {str(error).partition('. ')[0]}") from None


def _decode(header: str, path: Path) -> _Header:
    import msgspec  # Writing does without it, and so does the parity suite on a bare machine.

    try:
        require_known_format(path, msgspec.json.decode(header, type=Versioned), NEWEST_CASE_FORMAT)
        return msgspec.json.decode(header, type=_Header)
    except msgspec.MsgspecError as error:
        raise InputError(f"{path} has a damaged description: {error}") from None


def load_case(path: Path) -> Case:
    return open_case(path, overrides={}, ignored=()).case


def open_case(path: Path, overrides: Mapping[str, object], ignored: Collection[str]) -> OpenedCase:
    """`overrides` are keywords that take the place of the file's; `ignored` names its entries."""
    contents, metadata = _read(path)
    if not isinstance(contents, Mapping):
        raise InputError(f"{path} holds a {type(contents).__name__}, not a dict of named tensors")
    if _METADATA_KEY in metadata:
        return OpenedCase(_our_case(contents, metadata, path, overrides, ignored), list(ignored))
    file = user_files.read_user_file(contents, metadata, path, ignored)
    keywords = user_specs.keywords_in(file, overrides, path)
    case = Case(ATTENTION, file.tensors, parse_keywords(ATTENTION.spec_type, keywords))
    return OpenedCase(case, [*ignored, *user_specs.unread_names(file)])


def _our_case(
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    path: Path,
    overrides: Mapping[str, object],
    ignored: Collection[str],
) -> Case:
    header = _decode(metadata[_METADATA_KEY], path)
    op = op_named(header.stage)
    known = keywords_of(op.spec_type)
    foreign = [name for name, x in overrides.items() if name not in known and x is not None]
    if foreign and op is not ATTENTION:
        flag = foreign[0].replace("_", "-")
        raise InputError(f"--{flag} is for attention, and {path} is a {OPS[op.name].label} case")
    own = {name: x for name, x in tensors.items() if name not in known}
    if op is ATTENTION:  # Someone may have added to the file.
        others = {name: text for name, text in metadata.items() if name != _METADATA_KEY}
        user_specs.refuse_specs(user_files.entries_in({**own, **others}, ignored), path)
    stated = {name: x for name, x in tensors.items() if name in known} | header.spec
    keywords = {name: x for name, x in stated.items() if name not in ignored} | dict(overrides)
    return Case(op, own, parse_keywords(op.spec_type, keywords), header.numbering)
