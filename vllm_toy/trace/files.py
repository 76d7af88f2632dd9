"""Reads files of tensors: our saved cases, and users' own safetensors, `.npz` and `.pt` files."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.tensors import as_tensor
from vllm_toy.trace.cases import ATTENTION_TENSORS, METADATA_KEY, SPEC_TENSORS, Case, Header
from vllm_toy.trace.schema import Versioned, require_known_format

# Compared in lower case.
_NAMES = {
    "query": ("query", "q", "queries", "query_states"),
    "key": ("key", "k", "keys", "key_states"),
    "value": ("value", "v", "values", "value_states"),
    "output": ("output", "o", "out", "attn_output", "attn_out", "result"),
    **{name: (name,) for name in SPEC_TENSORS},
    "attn_mask": ("attn_mask", "mask", "attention_mask"),
}
_SCALARS = ("is_causal", "query_offset", "window", "scale", "softcap", "layout", "dtype")


def _load(path: Path) -> tuple[Any, dict[str, str]]:
    """The file's contents, and its metadata."""
    match path.suffix.lower():
        case ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
        case ".npz":
            with np.load(path, allow_pickle=False) as archive:
                return dict(archive), {}
        case ".pt" | ".pth":
            return torch.load(path, map_location="cpu", weights_only=True), {}
    raise InputError("its name must end in .safetensors, .npz or .pt")


def _by_our_names(contents: Mapping[Any, Any], path: Path) -> dict[str, Tensor]:
    tensors = {}
    for name, spellings in _NAMES.items():
        found = [
            key for key, x in contents.items() if str(key).lower() in spellings and x is not None
        ]
        if len(found) > 1:
            raise InputError(
                f"{path} holds both {found[0]!r} and {found[1]!r}; keep one as the {name}"
            )
        if found:
            tensors[name] = as_tensor(name, contents[found[0]])
        elif name in ATTENTION_TENSORS:
            held = ", ".join(map(str, list(contents)[:12])) or "nothing"
            raise InputError(
                f"{path} has no {name} (called {', '.join(spellings)}); it holds {held}"
            )
    return tensors


def _saved_case(tensors: dict[str, Tensor], description: str, path: Path) -> Case:
    try:
        require_known_format(path, msgspec.json.decode(description, type=Versioned))
        header = msgspec.json.decode(description, type=Header)
    except msgspec.MsgspecError as error:
        raise InputError(f"{path} has a damaged description: {error}") from None
    return Case(header.stage, tensors, header.spec, header.numbering)


def load_case(path: Path) -> Case:
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    try:
        contents, metadata = _load(path)
    except pickle.UnpicklingError:
        raise InputError(
            f"cannot read {path}: it is damaged, or holds objects that are unsafe to load; "
            "save a dict of plain tensors"
        ) from None
    except Exception as error:  # Each library has its own errors for damaged files.
        raise InputError(f"cannot read {path}: {str(error).partition('. ')[0]}") from None
    if METADATA_KEY in metadata:
        return _saved_case(contents, metadata[METADATA_KEY], path)
    if not isinstance(contents, Mapping):
        raise InputError(f"{path} holds a {type(contents).__name__}, not a dict of named tensors")
    spec = {name: contents[name] for name in _SCALARS if name in contents}
    spec = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in spec.items()}
    return Case("attention", _by_our_names(contents, path), spec)
