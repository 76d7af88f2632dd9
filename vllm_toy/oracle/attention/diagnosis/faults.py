"""Candidate faults: the problems that a kernel may have solved instead of the right one."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact import visibility
from vllm_toy.oracle.attention.problem import Cells, MaskFunction, Problem


class Fault(NamedTuple):
    cause: str
    condition: str  # Completes "matches if ...".
    problem: Problem
    # A fault that coarse rounding can mimic in one row has to be seen in several.
    min_cells: int = 1


def _fault(
    problem: Problem, cause: str, condition: str, min_cells: int = 1, **changes: Any
) -> Fault:
    return Fault(cause, condition, dataclasses.replace(problem, **changes), min_cells)


_NO_LIMITS: dict[str, Any] = {"is_causal": False, "window": None, "seq_lens": None}


def _spelt_out(problem: Problem, batch: int) -> Problem | None:
    """Restate a mask that amounts to a causal band and key padding in those terms."""
    mask = problem.attn_mask
    if not isinstance(mask, Tensor) or problem.is_causal or problem.window or mask.stride(2) == 0:
        return None
    plane = mask[batch, 0]
    visible = (plane if plane.dtype == torch.bool else plane > visibility.HIDING_BIAS).cpu()
    rows = visible.any(dim=1).nonzero().flatten()
    if not len(rows):
        return None
    first = visible.byte().argmax(dim=1)[rows]
    last = problem.num_keys - 1 - visible.flip(1).byte().argmax(dim=1)[rows]
    offset, nearest = int((last - rows).max()), int((first - rows).min())
    padding = visible.any(dim=0)
    causal = padding.expand_as(visible).tril(offset)
    for window in (None, offset - nearest + 1):
        # Keys that precede every window are hidden by the window, not by padding.
        keys = padding if window is None else padding | (torch.arange(len(padding)) < nearest)
        if torch.equal(visible, causal if window is None else causal.triu(nearest)):
            key_mask = None if keys.all() else keys.to(mask.device).expand_as(mask[:, :1])
            changes = {"is_causal": True, "query_offset": offset, "window": window}
            return dataclasses.replace(problem, attn_mask=key_mask, **changes)  # type: ignore[arg-type]
    return None


def _causal_faults(problem: Problem) -> Iterator[Fault]:
    offset, at_end = problem.query_offset, problem.num_keys - problem.num_rows
    if not problem.is_causal:
        for shift in dict.fromkeys((offset, at_end, 0)):
            condition = "a causal mask is applied, which was not asked for"
            yield _fault(problem, "causal_spurious", condition, is_causal=True, query_offset=shift)
        return
    yield _fault(problem, "causal_dropped", "there is no causal mask", is_causal=False)
    if problem.window:
        condition = "there is no causal mask and no window"
        yield _fault(problem, "causal_dropped", condition, is_causal=False, window=None)
    for shift in dict.fromkeys((0, at_end, offset - 1, offset + 1)):
        if shift != offset:
            condition = f"the first query stands at position {shift}, not {offset}"
            condition += " (a top-left triangle)" if shift == 0 else ""
            yield _fault(problem, "causal_misaligned", condition, query_offset=shift)


def _window_faults(problem: Problem) -> Iterator[Fault]:
    if (window := problem.window) is not None:
        for size in (window + 1, window - 1):
            condition = f"the window is {size}, not {window}"
            yield _fault(problem, "window_off_by_one", condition, window=size)
        yield _fault(problem, "window_dropped", f"the window of {window} is ignored", window=None)


def _misread_masks(
    problem: Problem, mask: MaskFunction, name: str, **changes: Any
) -> Iterator[Fault]:
    def attends(cells: Cells, keys: Tensor) -> Tensor:
        entries = mask(cells, keys)
        return entries if entries.dtype == torch.bool else entries == 0

    yield _fault(
        problem,
        "mask_inverted",
        f"{name} is inverted, as when an additive mask is cast to bool",
        attn_mask=lambda cells, keys: ~attends(cells, keys),
        **changes,
    )
    yield _fault(
        problem,
        "mask_added_as_number",
        f"{name} is added to the logits as 1 and 0",
        attn_mask=lambda cells, keys: attends(cells, keys).double(),
        **changes,
    )


def _mask_faults(problem: Problem) -> Iterator[Fault]:
    def given(cells: Cells, keys: Tensor) -> Tensor:
        mask = visibility.mask_of(problem, cells, keys)
        assert mask is not None
        return mask

    def combined(cells: Cells, keys: Tensor) -> Tensor:
        hidden, _ = visibility.hidden_and_bias(dense, cells, keys)
        if hidden is None:
            return torch.ones(1, 1, len(keys), dtype=torch.bool, device=problem.query.device)
        return ~hidden

    dense = dataclasses.replace(problem, key_indices=None)
    has_limits = problem.is_causal or problem.window or problem.seq_lens
    if problem.seq_lens is not None:
        yield _fault(problem, "mask_dropped", "the packed sequences see each other", seq_lens=None)
    if problem.key_indices is not None:
        yield Fault("mask_dropped", "key_indices is ignored", dense)
        if not problem.is_causal:
            yield _fault(
                dense, "mask_dropped", "plain causal attention replaces key_indices", is_causal=True
            )
    if problem.attn_mask is not None:
        yield _fault(problem, "mask_dropped", "attn_mask is ignored", attn_mask=None)
        yield from _misread_masks(problem, given, "attn_mask")
    if has_limits:
        if problem.attn_mask is not None or problem.seq_lens is not None:
            yield _fault(
                problem, "mask_dropped", "there is no mask at all", attn_mask=None, **_NO_LIMITS
            )
        yield from _misread_masks(problem, combined, "the mask", **_NO_LIMITS)


def _head_faults(problem: Problem) -> Iterator[Fault]:
    num_kv_heads = problem.key.shape[1]
    if 1 < num_kv_heads < problem.num_heads:
        tiled = torch.arange(problem.num_heads) % num_kv_heads
        used, meant = (
            ", ".join(map(str, (x[:8] + problem.numbering.kv_head).tolist()))
            for x in (tiled, problem.kv_heads)
        )
        condition = f"query heads use KV heads [{used}, ...], not [{meant}, ...]"
        yield _fault(problem, "gqa_order", condition, kv_heads=tiled)


def other_kv_heads(problem: Problem) -> Iterator[Problem]:
    """The problem with every query head on KV head 0, then 1, and so on."""
    for kv_head in range(problem.key.shape[1]):
        yield dataclasses.replace(problem, kv_heads=torch.full_like(problem.kv_heads, kv_head))


def candidates(problem: Problem, batch: int) -> Iterator[Fault]:
    """Every fault that needs no fitting. Of two with the same output, the first reads better."""
    if (spelt_out := _spelt_out(problem, batch)) is not None:
        yield from _window_faults(spelt_out)
    yield from _window_faults(problem)
    yield from _mask_faults(problem)
    if spelt_out is not None:
        yield from _causal_faults(spelt_out)
        yield _fault(
            spelt_out, "mask_dropped", "only the mask's causal part is applied", attn_mask=None
        )
    yield from _causal_faults(problem)
    yield from _head_faults(problem)
    if problem.softcap is not None:
        condition = f"the softcap of {problem.softcap:g} is ignored"
        yield _fault(problem, "softcap_dropped", condition, min_cells=4, softcap=None)
    if problem.sinks is not None:
        yield _fault(problem, "sinks_dropped", "the sinks are ignored", min_cells=4, sinks=None)
    if problem.alibi_slopes is not None:
        yield _fault(problem, "alibi_dropped", "ALiBi is ignored", min_cells=4, alibi_slopes=None)


def without_each_feature(problem: Problem) -> Iterator[tuple[str, Problem]]:
    """Each requested feature, with the problem that results from ignoring it."""
    for field in dataclasses.fields(problem):
        value, default_value = getattr(problem, field.name), field.default
        unchanged = value is default_value or (field.name == "query_offset" and not value)
        if default_value is not dataclasses.MISSING and not unchanged:
            yield field.name, dataclasses.replace(problem, **{field.name: default_value})
    if (
        problem.scale != (default := problem.query.shape[3] ** -0.5)
        and abs(problem.scale / default - 1) > 1e-6
    ):
        yield "scale", dataclasses.replace(problem, scale=default)
    for fault in _head_faults(problem):
        yield "grouped queries", fault.problem
