"""Opens the file that `check` and `reproduce` are given: a saved case, or a user's own tensors.

A user's file may spell tensors and keywords as any library does. What is in doubt is refused by
name, since a misread spec would give a wrong verdict.
"""

import ast
import contextlib
import difflib
import functools
import json
import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import as_tensor, keywords_of, parse_keywords
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import CHECK_KEYWORDS, NO_LIMIT, OTHER_NAMES, AttentionSpec
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.registry import OPS
from vllm_toy.trace.case_files import METADATA_KEY, StoredCase, read_safetensors, reading

_REFUSED_BY_TORCH = re.compile(r"GLOBAL ([\w.]+)")
_MAX_DEPTH = 8
_MAX_TEXT = 2**20
# A file that can hold only arrays keeps these as arrays.
_SCALARS = (
    *("is_causal", "query_offset", "window", "scale", "softcap"),
    *("layout", "dtype", "max_rows"),
)
# Names under which a whole spec is kept.
_GROUPS = ("spec", "kwargs", "args", "params", "options", "config", "meta", "metadata")
# One number under these names may only repeat the length of an axis.
_SIZES = ("seqlen", "seqlenq", "seqlenk", "seqlenkv", "length", "rows", "kvheads")
_TENSORS = {
    "query": ("query", "q", "queries", "query_states"),
    "key": ("key", "k", "keys", "key_states"),
    "value": ("value", "v", "values", "value_states"),
    "output": ("output", "o", "out", "attn_output", "attn_out", "result"),
}
# Taken if the file has none of the above. Beside them, they could be a cache to compare with.
_CACHES = {"key": ("k_cache", "key_cache"), "value": ("v_cache", "value_cache")}
# A name that holds one of these would change what attention computes.
_TELLING_PARTS = (
    *("causal", "window", "sliding", "chunk", "prefix", "mask", "padding", "bias", "alibi"),
    *("slope", "sink", "scale", "scaling", "softcap", "logitcap", "temperature", "dropout"),
    *("seqlen", "seqused", "lens", "length", "offset", "indptr", "indices", "startloc", "leftpad"),
    *("table", "scoremod", "layout", "cachebatch", "kcache", "vcache", "keycache", "valuecache"),
    *("rotarycos", "rotarysin", "segment", "documentid", "docid", "bidirectional", "topk"),
    *("kvlen", "keylen"),
)
# As in `attn_type="causal"`.
_SELECTORS = ("type", "mode", "kind", "pattern", "variant")
_KINDS_OF_MASK = ("causal", "sliding", "window", "local", "chunk", "prefix", "alibi")


class OpenedCase(NamedTuple):
    case: Case
    unread: list[str]  # The file's entries that the case does not use.


def open_case(path: Path, overrides: Mapping[str, object], ignored: Collection[str]) -> OpenedCase:
    """Read a case. `overrides` replace the file's keywords, and `ignored` names its entries."""
    with reading(path):
        contents, metadata = _open(path)
    if not isinstance(contents, Mapping):
        raise InputError(f"{path} holds a {type(contents).__name__}, not a dict of named tensors")
    if METADATA_KEY in metadata:
        return OpenedCase(_our_case(contents, metadata, path, overrides, ignored), list(ignored))
    file = _read_user_file(contents, metadata, path, ignored)
    keywords = _keywords_in(file, overrides, path)
    case = Case(ATTENTION, file.tensors, parse_keywords(ATTENTION.spec_type, keywords))
    return OpenedCase(case, [*ignored, *_unread_names(file)])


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
        _refuse_specs(_entries_in({**stored.tensors, **others}, ignored), path)
    keywords = {name: x for name, x in stored.keywords.items() if name not in ignored}
    return stored._replace(keywords=keywords | dict(overrides)).as_case()


class _Contents(NamedTuple):
    contents: object
    metadata: Mapping[str, str] = {}


def _open(path: Path) -> _Contents:
    match path.suffix.lower():
        case ".safetensors":
            return _Contents(*read_safetensors(path))
        case ".npz":
            if not zipfile.is_zipfile(path):
                raise InputError("it is cut short, or was not written by numpy.savez")
            with np.load(path, allow_pickle=False) as archive:
                return _Contents({name: _array(archive, name) for name in archive})
        case ".pt" | ".pth":
            return _Contents(_unpickled(path))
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


class NamedValue(NamedTuple):
    name: str  # As the file spells it.
    value: object


class UserFile(NamedTuple):
    tensors: dict[str, Tensor]  # Query, key, value and output, under our names.
    entries: list[NamedValue]  # All else, with nested dicts and JSON unfolded.


class _Pairs(list[tuple[str, object]]):
    """A JSON object, which may give one name twice."""


def _read_user_file(
    contents: Mapping[object, object],
    metadata: Mapping[str, str],
    path: Path,
    ignored: Collection[str],
) -> UserFile:
    rest = {name: x for name, x in contents.items() if x is not None and name not in ignored}
    tensors = {}
    for name in _TENSORS:
        stored = rest.pop(_name_of(name, rest, contents, path))
        if isinstance(stored, Tensor) and stored.is_meta:
            raise InputError(f"the {name} in {path} is a meta tensor, which has no values")
        tensors[name] = as_tensor(name, stored)
    return UserFile(tensors, [*_entries_in(rest, ignored), *_entries_in(metadata, ignored)])


def _name_of(
    tensor: str, candidates: Collection[object], held: Collection[object], path: Path
) -> object:
    for known in (_TENSORS[tensor], _CACHES.get(tensor, ())):
        found = [name for name in candidates if _plain(name) in map(_plain, known)]
        if len(found) > 1:
            raise InputError(
                f"{path} holds both {found[0]!r} and {found[1]!r}; keep one as the {tensor}"
            )
        if found:
            return found[0]
    called = ", ".join(_TENSORS[tensor])
    names = ", ".join(map(str, list(held)[:12])) or "nothing"
    raise InputError(f"{path} has no {tensor} (called {called}); it holds {names}")


def _entries_in(group: Mapping | _Pairs, ignored: Collection[str]) -> Iterator[NamedValue]:
    """Every named value that is not None, at any depth."""
    return _unfolded(group, ignored, seen=set(), depth=0)


def _unfolded(
    group: Mapping | _Pairs, ignored: Collection[str], seen: set[int], depth: int
) -> Iterator[NamedValue]:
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
            yield NamedValue(str(name), value)


def _decoded(value: object) -> object:
    """Parse a value that was stored as text, with `json.dumps` or with `str`."""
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


def _keywords_in(file: UserFile, overrides: Mapping[str, object], path: Path) -> dict[str, object]:
    """Turn a file's named values into keywords. `overrides` replace them, and settle any doubt."""
    axes = {size for x in file.tensors.values() for size in x.shape}
    entries = [entry for entry in file.entries if not _only_gives_a_size(entry, axes)]
    _refuse_specs([e for e in entries if not _keywords_meant_by(e.name)], path)

    sources: dict[str, NamedValue] = {}
    keywords: dict[str, object] = {}
    for entry in entries:
        for keyword in _keywords_meant_by(entry.name):
            if keyword in overrides:
                continue
            value = _value(keyword, entry, path)
            if keyword in keywords and not _agree(value, keywords[keyword]):
                raise InputError(
                    f"{path} has {sources[keyword].name!r} and {entry.name!r}, which disagree "
                    f"about {keyword}; keep one"
                )
            sources[keyword] = entry
            keywords[keyword] = value

    keywords |= overrides
    if "window" in sources:
        _refuse_vague_window(sources["window"], keywords, path)
    return keywords


def _unread_names(file: UserFile) -> list[str]:
    """Name the entries that take no part in the verdict. No list of spellings is complete."""
    names = [entry.name for entry in file.entries if not _keywords_meant_by(entry.name)]
    return list(dict.fromkeys(names))


def _refuse_specs(unused: Iterable[NamedValue], path: Path) -> None:
    """Raise if any of these entries looks as if it changes what attention computes."""
    for entry in unused:
        name = entry.name
        if "dropout" in _plain(name) and _as_python(entry.value) == 0:
            continue
        is_unread_group = _plain(name) in _GROUPS and _has_telling_part(entry.value)
        is_selector = _selects_a_mask(name, entry.value)
        if is_unread_group or is_selector or _looks_like_spec(name):
            nearest = _nearest_keyword(name)
            hint = "" if nearest is None else f" (is it {nearest}?)"
            raise InputError(
                f"{path} has {name!r}{hint}, which looks like part of the spec and is not "
                f"understood; state it with a keyword of check_attention, or pass --ignore {name}"
            )


def _as_python(value: object) -> object:
    """A number, or a list, for an array of one or two elements."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        size = math.prod(value.shape)
        if size > 2:
            return f"an array of shape {list(value.shape)}"
        return value.item() if size == 1 else value.flatten().tolist()
    return value


def _only_gives_a_size(entry: NamedValue, axes: set[int]) -> bool:
    if _plain(entry.name) not in _SIZES:
        return False
    is_list = isinstance(entry.value, Tensor | np.ndarray) and entry.value.ndim > 0
    if is_list and _keywords_meant_by(entry.name):
        return False
    size = _as_python(entry.value)
    return isinstance(size, int) and size in axes


def _value(keyword: str, entry: NamedValue, path: Path) -> object:
    """The entry as `AttentionSpec` holds it, or None where it turns the feature off."""
    if keyword in ("mask_mod", "score_mod"):
        raise InputError(
            f"{path} has {entry.name!r}, but a file cannot hold a function; save what it gives as "
            "attn_mask, or pass it to check_attention"
        )
    value = _as_python(entry.value) if keyword in _SCALARS else entry.value
    is_foreign_window = keyword == "window" and _plain(entry.name) != "window"
    if is_foreign_window and value == NO_LIMIT:
        return None
    if _plain(entry.name) == "slidingwindow" and value == 0:
        return None
    try:
        return getattr(parse_keywords(AttentionSpec, {keyword: value}), keyword)
    except InputError as error:
        raise InputError(f"{path} has {entry.name!r}, but {error}") from None


def _agree(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        is_same_kind = (a.dtype == torch.bool) == (b.dtype == torch.bool)
        return is_same_kind and torch.equal(a.double(), b.double())
    if isinstance(a, float) and isinstance(b, float):  # One may have been kept in float32.
        return math.isclose(a, b, rel_tol=1e-7)
    return a == b


def _refuse_vague_window(source: NamedValue, keywords: Mapping[str, object], path: Path) -> None:
    """Refuse a window whose meaning differs among libraries.

    They agree on a pair, and on one `sliding_window` of causal attention.
    """
    size = keywords["window"]
    name = _plain(source.name)
    if not isinstance(size, int) or name == "window":
        return
    if name == "slidingwindow" and keywords.get("is_causal"):
        return
    doubt = (
        "without is_causal, which leaves open whether it looks ahead"
        if name == "slidingwindow"
        else "as one number, which may or may not count the query's own key"
    )
    raise InputError(
        f"{path} has {source.name!r} {doubt}; pass --window LEFT,RIGHT, "
        f"such as {size - 1},0 for the last {size} keys"
    )


def _plain(name: object) -> str:
    """Normalise a name: `Is_Causal`, `isCausal` and `is-causal` all give `iscausal`."""
    return "".join(filter(str.isalnum, str(name).lower()))


@functools.cache
def _keywords_by_spelling() -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    for keyword in CHECK_KEYWORDS:
        for spelling in (keyword, *OTHER_NAMES.get(keyword, ())):
            table.setdefault(_plain(spelling), []).append(keyword)
    return table


def _keywords_meant_by(name: object) -> list[str]:
    """Our keywords for a name: two for `cu_seqlens`, and none for one that is not known."""
    return _keywords_by_spelling().get(_plain(name), [])


def _nearest_keyword(name: object) -> str | None:
    close = difflib.get_close_matches(_plain(name), _keywords_by_spelling(), n=1, cutoff=0.82)
    return _keywords_by_spelling()[close[0]][0] if close else None


def _has_telling_part(text: object) -> bool:
    letters = _plain(text)
    return any(part in letters for part in _TELLING_PARTS)


def _selects_a_mask(name: object, value: object) -> bool:
    is_selector = _plain(name).endswith(_SELECTORS) and isinstance(value, str)
    return is_selector and any(kind in _plain(value) for kind in _KINDS_OF_MASK)


def _looks_like_spec(name: object) -> bool:
    # FlashAttention's max_seqlen_q only sizes the launch.
    if _plain(name).startswith("max") and "len" in _plain(name):
        return False
    return _has_telling_part(name) or _nearest_keyword(name) is not None
