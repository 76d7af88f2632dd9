"""Opens the file that `check` and `reproduce` are given: a saved case, or a user's own tensors."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_toy.cli import user_files, user_specs
from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import keywords_of, parse_keywords
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.registry import OPS
from vllm_toy.trace.case_files import METADATA_KEY, StoredCase, read_safetensors, reading

_REFUSED_BY_TORCH = re.compile(r"GLOBAL ([\w.]+)")


class _File(NamedTuple):
    contents: object
    metadata: Mapping[str, str] = {}


class OpenedCase(NamedTuple):
    case: Case
    unread: list[str]  # The file's entries that the case does not use.


def _open(path: Path) -> _File:
    match path.suffix.lower():
        case ".safetensors":
            return _File(*read_safetensors(path))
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


def open_case(path: Path, overrides: Mapping[str, object], ignored: Collection[str]) -> OpenedCase:
    """`overrides` are keywords that take the place of the file's; `ignored` names its entries."""
    with reading(path):
        contents, metadata = _open(path)
    if not isinstance(contents, Mapping):
        raise InputError(f"{path} holds a {type(contents).__name__}, not a dict of named tensors")
    if METADATA_KEY in metadata:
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
    stored = StoredCase.of(tensors, metadata, path)
    op = stored.op
    known = keywords_of(op.spec_type)
    foreign = [name for name, x in overrides.items() if name not in known and x is not None]
    if foreign and op is not ATTENTION:
        flag = foreign[0].replace("_", "-")
        raise InputError(f"--{flag} is for attention, and {path} is a {OPS[op.name].label} case")
    if op is ATTENTION:  # Someone may have added to the file.
        others = {name: text for name, text in metadata.items() if name != METADATA_KEY}
        user_specs.refuse_specs(user_files.entries_in({**stored.tensors, **others}, ignored), path)
    keywords = {name: x for name, x in stored.keywords.items() if name not in ignored}
    return stored._replace(keywords=keywords | dict(overrides)).as_case()
