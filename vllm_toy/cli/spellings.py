"""What other libraries call the tensors and keywords of an attention call."""

import difflib

from vllm_toy.oracle.attention.spec import CHECK_KEYWORDS, OTHER_NAMES

TENSORS = {
    "query": ("query", "q", "queries", "query_states"),
    "key": ("key", "k", "keys", "key_states"),
    "value": ("value", "v", "values", "value_states"),
    "output": ("output", "o", "out", "attn_output", "attn_out", "result"),
}
# Taken if the file has none of the above. Beside them, they could be a cache to compare with.
CACHES = {"key": ("k_cache", "key_cache"), "value": ("v_cache", "value_cache")}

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


def plain(name: object) -> str:
    """`Is_Causal`, `isCausal` and `is-causal` are all `iscausal`."""
    return "".join(filter(str.isalnum, str(name).lower()))


def _keywords_by_spelling() -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    for keyword in CHECK_KEYWORDS:
        for spelling in (keyword, *OTHER_NAMES.get(keyword, ())):
            table.setdefault(plain(spelling), []).append(keyword)
    return table


_KEYWORDS = _keywords_by_spelling()


def keywords_meant_by(name: object) -> list[str]:
    """Two for `cu_seqlens`, and none for a name that is not known."""
    return _KEYWORDS.get(plain(name), [])


def nearest_keyword(name: object) -> str | None:
    close = difflib.get_close_matches(plain(name), _KEYWORDS, n=1, cutoff=0.82)
    return _KEYWORDS[close[0]][0] if close else None


def has_telling_part(text: object) -> bool:
    letters = plain(text)
    return any(part in letters for part in _TELLING_PARTS)


def selects_a_mask(name: object, value: object) -> bool:
    is_selector = plain(name).endswith(_SELECTORS) and isinstance(value, str)
    return is_selector and any(kind in plain(value) for kind in _KINDS_OF_MASK)


def looks_like_spec(name: object) -> bool:
    # FlashAttention's max_seqlen_q only sizes the launch.
    if plain(name).startswith("max") and "len" in plain(name):
        return False
    return has_telling_part(name) or nearest_keyword(name) is not None
