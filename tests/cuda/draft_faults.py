"""Faults of Triton attention that show only when a step holds drafts."""

import dataclasses

import torch

from tests.cuda.faults import kernel
from tests.support.faults import _under

_MOST_TOKENS = 8  # A step with more is a prefill.


@kernel
def drafts_see_each_other(run, query, metadata, output):
    is_prefill = metadata.max_query_len > _MOST_TOKENS
    run(metadata=dataclasses.replace(metadata, causal=is_prefill))


def rejected_drafts_stay(layer):
    """A slot that an earlier step wrote is not written again."""
    written = []

    def update(sound, module, key, value, cache, slots):
        is_taken = torch.isin(slots, torch.tensor(written, dtype=slots.dtype))
        written.extend(slots.tolist())
        sound(module, key, value, cache, slots.masked_fill(is_taken, -1))

    return _under(layer.impl, "do_kv_cache_update", update)
