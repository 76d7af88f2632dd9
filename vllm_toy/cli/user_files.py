"""Finds the tensors, and all other named values, in a file that a user saved from one call."""

import ast
import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_toy.cli import spellings
from vllm_toy.cli.spellings import plain
from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import as_tensor

_MAX_DEPTH = 8
_MAX_TEXT = 2**20


class Entry(NamedTuple):
    name: str  # As the file spells it.
    value: object


class UserFile(NamedTuple):
    tensors: dict[str, Tensor]  # Query, key, value and output, under our names.
    entries: list[Entry]  # All else, with nested dicts and JSON unfolded.


class _Pairs(list[tuple[str, object]]):
    """A JSON object, which may give one name twice."""


def read_user_file(
    contents: Mapping[object, object],
    metadata: Mapping[str, str],
    path: Path,
    ignored: Collection[str],
) -> UserFile:
    rest = {name: x for name, x in contents.items() if x is not None and name not in ignored}
    tensors = {}
    for name in spellings.TENSORS:
        stored = rest.pop(_name_of(name, rest, contents, path))
        if isinstance(stored, Tensor) and stored.is_meta:
            raise InputError(f"the {name} in {path} is a meta tensor, which has no values")
        tensors[name] = as_tensor(name, stored)
    return UserFile(tensors, [*entries_in(rest, ignored), *entries_in(metadata, ignored)])


def _name_of(
    tensor: str, candidates: Collection[object], held: Collection[object], path: Path
) -> object:
    for known in (spellings.TENSORS[tensor], spellings.CACHES.get(tensor, ())):
        found = [name for name in candidates if plain(name) in map(plain, known)]
        if len(found) > 1:
            raise InputError(
                f"{path} holds both {found[0]!r} and {found[1]!r}; keep one as the {tensor}"
            )
        if found:
            return found[0]
    called = ", ".join(spellings.TENSORS[tensor])
    names = ", ".join(map(str, list(held)[:12])) or "nothing"
    raise InputError(f"{path} has no {tensor} (called {called}); it holds {names}")


def entries_in(group: Mapping | _Pairs, ignored: Collection[str]) -> Iterator[Entry]:
    """Every named value that is not None, at any depth."""
    return _unfolded(group, ignored, seen=set(), depth=0)


def _unfolded(
    group: Mapping | _Pairs, ignored: Collection[str], seen: set[int], depth: int
) -> Iterator[Entry]:
    if depth > _MAX_DEPTH:
        raise InputError(f"the file nests its values more than {_MAX_DEPTH} deep")
    for name, stored in group.items() if isinstance(group, Mapping) else group:
        if name in ignored or id(stored) in seen:
            continue
        if isinstance(stored, Mapping):  # A pickle can hold one dict many times, or in itself.
            seen.add(id(stored))
        value = _decoded(stored)
        if isinstance(value, Mapping | _Pairs):
            yield from _unfolded(value, ignored, seen, depth + 1)
        elif value is not None:
            yield Entry(str(name), value)


def _decoded(value: object) -> object:
    """Metadata holds only text, written with `json.dumps` or with `str`."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "SU" and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str) or len(value) > _MAX_TEXT:
        return value
    text = value.strip()
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, object_pairs_hook=_Pairs)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return {"true": True, "false": False}.get(text.lower(), text)
