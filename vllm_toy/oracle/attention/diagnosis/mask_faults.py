"""Faults in which keys a query sees: the window, the mask and the causal triangle."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.exact import visibility
from vllm_toy.oracle.attention.problem import Cells, MaskFunction, Problem

# A lookahead of this many keys or more stands for none.
_NO_LIMIT = 2**31


def mask_faults(problem: Problem, batch: int) -> Iterator[Fault]:
    as_band = _as_causal_band(problem, batch)
    if as_band is not None:
        yield from _window_faults(as_band)
    yield from _window_faults(problem)
    yield from _packing_faults(problem)
    yield from _given_mask_faults(problem)
    yield from _whole_mask_faults(problem)
    if as_band is not None:
        yield from _causal_faults(as_band)
        condition = "only the mask's causal part is applied"
        yield Fault("mask_dropped", condition, replace(as_band, attn_mask=None))
    yield from _causal_faults(problem)


def _as_causal_band(problem: Problem, batch: int) -> Problem | None:
    """Restate a mask that amounts to a causal band and key padding in those terms."""
    mask = problem.attn_mask
    has_band = problem.is_causal or problem.window or problem.lookahead is not None
    if not isinstance(mask, Tensor) or has_band or mask.stride(2) == 0:
        return None
    plane = mask[batch, 0]
    visible = plane if plane.dtype == torch.bool else plane > visibility.HIDING_BIAS
    visible = visible.cpu()  # [L, S]
    rows = visible.any(dim=1).nonzero().flatten()
    if not len(rows):
        return None

    first_key = visible.byte().argmax(dim=1)[rows]
    last_key = problem.num_keys - 1 - visible.flip(1).byte().argmax(dim=1)[rows]
    lowest_diagonal = int((first_key - rows).min())
    highest_diagonal = int((last_key - rows).max())
    unpadded = visible.any(dim=0)
    triangle = unpadded.expand_as(visible).tril(highest_diagonal)
    if torch.equal(visible, triangle):
        window = None
    elif torch.equal(visible, triangle.triu(lowest_diagonal)):
        window = highest_diagonal - lowest_diagonal + 1
        # Keys that precede every window are hidden by the window, not by padding.
        unpadded = unpadded | (torch.arange(problem.num_keys) < lowest_diagonal)
    else:
        return None
    key_mask = None if unpadded.all() else unpadded.to(mask.device).expand_as(mask[:, :1])
    return replace(
        problem, attn_mask=key_mask, is_causal=True, query_offset=highest_diagonal, window=window
    )


def _window_faults(problem: Problem) -> Iterator[Fault]:
    window = problem.window
    if window is None and problem.lookahead is None:
        return
    is_pair = problem.lookahead is not None
    if window is not None and not is_pair:
        for size in (window + 1, window - 1):
            condition = f"the window is {size}, not {window}"
            if problem.is_causal and size > 0:
                condition += f" (as a pair, ({size - 1}, 0), not ({window - 1}, 0))"
            yield Fault("window_off_by_one", condition, replace(problem, window=size))
    if is_pair or not problem.is_causal:
        yield from _window_pair_faults(problem)
    condition = f"the window of {_as_pair(problem) if is_pair else window} is ignored"
    yield Fault("window_dropped", condition, problem.without_window())


def _as_pair(problem: Problem) -> tuple[int, int]:
    """The keys that the window shows to the left and to the right; -1 is no limit."""
    left = -1 if problem.window is None else problem.window - 1
    if problem.lookahead is None:
        return left, left
    return left, problem.lookahead if problem.lookahead < _NO_LIMIT else -1


def _window_pair_faults(problem: Problem) -> Iterator[Fault]:
    left, right = _as_pair(problem)
    for step in (1, -1):
        lefts = (left, left + step) if left >= 0 and left + step >= 0 else (left,)
        rights = (right, right + step) if right >= 0 and right + step >= 0 else (right,)
        for pair in itertools.product(lefts, rights):
            if pair != (left, right):
                condition = f"the window is {pair}, not {(left, right)}"
                window = None if pair[0] < 0 else pair[0] + 1
                lookahead = _NO_LIMIT if pair[1] < 0 else pair[1]
                faulty = replace(problem, window=window, lookahead=lookahead)
                yield Fault("window_off_by_one", condition, faulty)


def _causal_faults(problem: Problem) -> Iterator[Fault]:
    offset = problem.query_offset
    at_end = problem.num_keys - problem.num_rows
    if not problem.is_causal:
        condition = "a causal mask is applied, which was not asked for"
        for shift in dict.fromkeys((offset, at_end, 0)):
            causal = replace(problem, is_causal=True, query_offset=shift)
            yield Fault("causal_spurious", condition, causal)
        return

    dropped = replace(problem, is_causal=False)
    yield Fault("causal_dropped", "there is no causal mask", dropped)
    if problem.window:
        condition = "there is no causal mask and no window"
        yield Fault("causal_dropped", condition, dropped.without_window())
    for shift in dict.fromkeys((0, at_end, offset - 1, offset + 1)):
        if shift == offset:
            continue
        condition = f"the first query stands at position {shift}, not {offset}"
        if shift == 0:
            condition += " (a top-left triangle)"
        yield Fault("causal_misaligned", condition, replace(problem, query_offset=shift))


def _packing_faults(problem: Problem) -> Iterator[Fault]:
    if problem.seq_lens is not None:
        condition = "the packed sequences see each other"
        yield Fault("mask_dropped", condition, replace(problem, seq_lens=None))
    if problem.key_indices is not None:
        dense = replace(problem, key_indices=None)
        yield Fault("mask_dropped", "key_indices is ignored", dense)
        if not problem.is_causal:
            condition = "plain causal attention replaces key_indices"
            yield Fault("mask_dropped", condition, replace(dense, is_causal=True))


def _given_mask_faults(problem: Problem) -> Iterator[Fault]:
    if problem.attn_mask is None:
        return

    def attends(cells: Cells, keys: Tensor) -> Tensor:
        mask = visibility.mask_of(problem, cells, keys)
        assert mask is not None
        return mask if mask.dtype == torch.bool else mask == 0

    unmasked = replace(problem, attn_mask=None)
    yield Fault("mask_dropped", f"{problem.mask_name} is ignored", unmasked)
    yield from _misread(unmasked, attends, problem.mask_name)


def _whole_mask_faults(problem: Problem) -> Iterator[Fault]:
    """Faults of a kernel that builds one mask from everything that hides a key."""
    if not (problem.is_causal or problem.window or problem.seq_lens):
        return
    dense = replace(problem, key_indices=None)

    def attends(cells: Cells, keys: Tensor) -> Tensor:
        hidden = visibility.hidden_and_bias(dense, cells, keys).hidden
        if hidden is None:
            return torch.ones(1, 1, len(keys), dtype=torch.bool, device=problem.device)
        return ~hidden

    unmasked = problem.unmasked()
    if problem.attn_mask is not None or problem.seq_lens is not None:
        yield Fault("mask_dropped", "there is no mask at all", unmasked)
    yield from _misread(unmasked, attends, "the mask")


def _misread(unmasked: Problem, attends: MaskFunction, name: str) -> Iterator[Fault]:
    """The ways in which `unmasked` may have been given the boolean mask `attends`."""

    def inverted(cells: Cells, keys: Tensor) -> Tensor:
        return ~attends(cells, keys)

    def as_number(cells: Cells, keys: Tensor) -> Tensor:
        return attends(cells, keys).double()

    condition = f"{name} is inverted, as when an additive mask is cast to bool"
    yield Fault("mask_inverted", condition, replace(unmasked, attn_mask=inverted))
    condition = f"{name} is added to the logits as 1 and 0"
    yield Fault("mask_added_as_number", condition, replace(unmasked, attn_mask=as_number))
