"""Turns the named values of a user's file into keywords. What is in doubt is refused by name."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vllm_toy.cli import spellings
from vllm_toy.cli.spellings import plain
from vllm_toy.cli.user_files import Entry, UserFile
from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import parse_keywords
from vllm_toy.oracle.attention.spec import NO_LIMIT, AttentionSpec

# A file that can hold only arrays keeps these as arrays.
_SCALARS = (
    *("is_causal", "query_offset", "window", "scale", "softcap"),
    *("layout", "dtype", "max_rows"),
)
# Names under which a whole spec is kept.
_GROUPS = ("spec", "kwargs", "args", "params", "options", "config", "meta", "metadata")
# One number under these names may only repeat the length of an axis.
_SIZES = ("seqlen", "seqlenq", "seqlenk", "seqlenkv", "length", "rows", "kvheads")


def keywords_in(file: UserFile, overrides: Mapping[str, object], path: Path) -> dict[str, object]:
    """`overrides` take the place of the file's keywords, and so settle any doubt about them."""
    axes = {size for x in file.tensors.values() for size in x.shape}
    entries = [entry for entry in file.entries if not _only_gives_a_size(entry, axes)]
    refuse_specs([e for e in entries if not spellings.keywords_meant_by(e.name)], path)

    sources: dict[str, Entry] = {}
    keywords: dict[str, object] = {}
    for entry in entries:
        for keyword in spellings.keywords_meant_by(entry.name):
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


def unread_names(file: UserFile) -> list[str]:
    """No list of spellings is complete, so a verdict names the entries that took no part in it."""
    names = [entry.name for entry in file.entries if not spellings.keywords_meant_by(entry.name)]
    return list(dict.fromkeys(names))


def refuse_specs(unused: Iterable[Entry], path: Path) -> None:
    """Raise if any of these entries looks as if it changes what attention computes."""
    for entry in unused:
        name = entry.name
        if "dropout" in plain(name) and _as_python(entry.value) == 0:
            continue
        is_unread_group = plain(name) in _GROUPS and spellings.has_telling_part(entry.value)
        is_selector = spellings.selects_a_mask(name, entry.value)
        if is_unread_group or is_selector or spellings.looks_like_spec(name):
            nearest = spellings.nearest_keyword(name)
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


def _only_gives_a_size(entry: Entry, axes: set[int]) -> bool:
    if plain(entry.name) not in _SIZES:
        return False
    is_list = isinstance(entry.value, Tensor | np.ndarray) and entry.value.ndim > 0
    if is_list and spellings.keywords_meant_by(entry.name):
        return False
    size = _as_python(entry.value)
    return isinstance(size, int) and size in axes


def _value(keyword: str, entry: Entry, path: Path) -> object:
    """The entry as `AttentionSpec` holds it, or None where it turns the feature off."""
    if keyword in ("mask_mod", "score_mod"):
        raise InputError(
            f"{path} has {entry.name!r}, but a file cannot hold a function; save what it gives as "
            "attn_mask, or pass it to check_attention"
        )
    value = _as_python(entry.value) if keyword in _SCALARS else entry.value
    is_foreign_window = keyword == "window" and plain(entry.name) != "window"
    if is_foreign_window and value == NO_LIMIT:
        return None
    if plain(entry.name) == "slidingwindow" and value == 0:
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


def _refuse_vague_window(source: Entry, keywords: Mapping[str, object], path: Path) -> None:
    """Libraries agree on a pair, and on one `sliding_window` of causal attention."""
    size = keywords["window"]
    name = plain(source.name)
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
