"""The public RoPE check. `examine` shows its four steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import as_float_tensor, parse_keywords
from vllm_toy.oracle.finding import (
    JUST_ROUNDING,
    OF_EMPTY_TENSORS,
    Diagnosis,
    Finding,
    Location,
    Numbering,
    Verdict,
)
from vllm_toy.oracle.rope.comparison import RopeComparison, allow_constant_shift, side_by_side
from vllm_toy.oracle.rope.config import head_size_in, keywords_in, text_fields
from vllm_toy.oracle.rope.diagnosis import diagnose
from vllm_toy.oracle.rope.exact import rotation_of
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.oracle.wording import describe_wrong_rows

_SHIFTED = "Positions are shifted by a constant per sequence, which attention cannot see."


def check_rope(
    query: object,
    key: object,
    rotated_query: object,
    rotated_key: object,
    *,
    positions: object = None,
    grids: Sequence[Sequence[int]] | None = None,
    config: object = None,
    layer: int | str | None = None,
    seq_len: int | None = None,
    theta: float | None = None,
    interleaved: bool | None = None,
    rotary_dim: int | None = None,
    inv_freq: object = None,
    dtype: object = None,
    numbering: Numbering | None = None,
) -> Finding:
    """Say whether a rotation differs from the exact one by rounding or by a bug, and why.

    Tensors are `[..., N, H, D]`. Give `positions`, `[N]` or for M-RoPE `[3, N]`, or `grids`, the
    (rows, columns) of each packed image, for Pixtral's 2D RoPE.

    `config`, a transformers configuration or its dict, states theta, the rotary width, the pairing
    and the scaling; other keywords override it. `layer`, an index or a layer type, is needed where
    its layers differ. Without it, theta is 10,000 and adjacent channels are paired.
    """
    keywords = {
        "positions": positions,
        "grids": grids,
        "theta": theta,
        "interleaved": None if interleaved is None else bool(interleaved),
        "seq_len": seq_len,
        "rotary_dim": rotary_dim,
        "inv_freq": inv_freq,
        "dtype": dtype,
    }
    if config is not None:
        keywords = _with_config(keywords, config, layer, as_float_tensor("query", query))
    elif layer is not None or seq_len is not None:
        raise InputError("layer and seq_len mean something only with a config")
    spec = parse_keywords(RopeSpec, keywords)
    return examine(query, key, rotated_query, rotated_key, spec, numbering)


def _with_config(
    keywords: dict[str, object], config: object, layer: int | str | None, query: Tensor
) -> dict[str, object]:
    given = {name: x for name, x in keywords.items() if x is not None}
    for name in ("grids", "inv_freq"):
        if name in given:
            raise InputError(f"give either config or {name}: a config states a text model's RoPE")
    fields = text_fields(config)
    channels = query.shape[-1] if query.ndim else 0
    head_size = head_size_in(fields) or channels
    stated = keywords_in(fields, layer, head_size)
    if "rotary_dim" not in given and channels not in (head_size, stated["rotary_dim"]):
        raise InputError(
            f"the config's heads have {head_size} channels, of which {stated['rotary_dim']} are "
            f"rotated, and the tensors' have {channels}; they must be [..., N, H, D]"
        )
    return stated | given


def closest_spec(tensors: Sequence[Tensor], specs: Sequence[RopeSpec]) -> RopeSpec:
    """Of several rotations that would all be right, return the one nearest to the kernel's.

    `tensors` are the first four arguments of `check_rope`.
    """
    if len(specs) == 1:
        return specs[0]
    before = side_by_side(*tensors[:2])
    after = side_by_side(*tensors[2:])
    _, num_rows, _, head_size = before.shape

    def distance(spec: RopeSpec) -> float:
        expected = rotation_of(spec, num_rows, head_size).apply(before)
        return float((after - expected).nan_to_num(0, 0, 0).norm())

    return min(specs, key=distance)


@torch.no_grad()
def examine(
    query: object,
    key: object,
    rotated_query: object,
    rotated_key: object,
    spec: RopeSpec,
    numbering: Numbering | None = None,
) -> Finding:
    """Judge one rotation of `[..., N, H, D]` tensors, given its parsed spec."""
    query = as_float_tensor("query", query)
    key = as_float_tensor("key", key)
    rotated_query = as_float_tensor("rotated_query", rotated_query)
    rotated_key = as_float_tensor("rotated_key", rotated_key)
    _check_shapes(query, key, rotated_query, rotated_key)
    num_rows, _, head_size = query.shape[-3:]

    # Step 1, exact.py: what should have been computed.
    rotation = rotation_of(spec, num_rows, head_size)
    if not query.numel():
        return OF_EMPTY_TENSORS

    # Steps 2 and 3, comparison.py: each row's budget, and its error against that.
    comparison = RopeComparison.of((query, key, rotated_query, rotated_key), rotation, spec.dtype)
    if not comparison.checkable.any():
        evidence = "No row has finite inputs."
        return Finding(Verdict.UNCHECKED, health=("non_finite_input",), evidence=(evidence,))
    comparison = allow_constant_shift(comparison)

    # Step 4, diagnosis.py: only on failure.
    diagnosis = JUST_ROUNDING if comparison.is_within_budget else diagnose(comparison, spec)
    return _finding(comparison, diagnosis, numbering or Numbering())


def _check_shapes(query: Tensor, key: Tensor, rotated_query: Tensor, rotated_key: Tensor) -> None:
    keeps_shapes = query.shape == rotated_query.shape and key.shape == rotated_key.shape
    if not (keeps_shapes and _belong_together(query, key)):
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, rotated_query, rotated_key))
        raise InputError(f"the tensors must be [..., N, H, D] and agree; got {shapes}")


def _belong_together(query: Tensor, key: Tensor) -> bool:
    if query.ndim < 3 or key.ndim < 3:
        return False
    *query_rows, num_heads, query_size = query.shape
    *key_rows, num_kv_heads, key_size = key.shape
    heads_divide = num_kv_heads > 0 and num_heads % num_kv_heads == 0
    return query_rows == key_rows and query_size == key_size and heads_divide


def _finding(comparison: RopeComparison, diagnosis: Diagnosis, numbering: Numbering) -> Finding:
    checkable = comparison.checkable
    expected = comparison.expected[checkable]
    error = (comparison.after[checkable] - expected).nan_to_num_(torch.inf, torch.inf, torch.inf)
    by_head = comparison.ratio_by_head
    batch, head, row = torch.unravel_index(by_head.argmax(), by_head.shape)
    return Finding(
        verdict=diagnosis.verdict,
        causes=diagnosis.causes,
        health=() if checkable.all() else ("non_finite_input",),
        max_abs_error=float(error.abs().max()),
        relative_error=float((error.norm() / expected.norm()).nan_to_num(0, torch.inf)),
        budget_ratio=float(comparison.ratio.max()),
        worst=numbering.locate(Location(int(batch), int(head), int(row))),
        evidence=(*diagnosis.evidence, *_notes(comparison, numbering)),
        not_exercised=() if comparison.is_exercised else ("rotation",),
        rows=int(checkable[..., : comparison.num_query_heads].sum()),
        head_ratios=tuple(by_head.amax(dim=(0, 2)).tolist()),
        dtype=comparison.precision.name,
    )


def _notes(comparison: RopeComparison, numbering: Numbering) -> list[str]:
    if comparison.is_within_budget:
        return [] if comparison.rotation.phase is None else [_SHIFTED]
    notes = []
    if comparison.key_ratio.max() <= 1:
        notes.append("Only the query is affected.")
    if comparison.query_ratio.max() <= 1:
        notes.append("Only the key is affected.")
    wrong = comparison.ratio_by_head > 1
    notes.append(describe_wrong_rows(wrong, torch.arange(wrong.shape[-1]), numbering))
    return notes
