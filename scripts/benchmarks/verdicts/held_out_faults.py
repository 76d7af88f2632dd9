"""Faults that played no part in setting thresholds."""

import math
import random

import torch
from torch import Tensor

from scripts.benchmarks.verdicts import faults
from scripts.benchmarks.verdicts.cases import BLOCK_SIZE, Case, Spec
from scripts.benchmarks.verdicts.faults import ANY, KEYS, WHOLE, Fault, changed, given


def _quarters(case: Case, rng: random.Random) -> list[int]:
    size = math.ceil(case.num_keys / 4)
    return [size, 2 * size, 3 * size]


@given
def _skipped_tile(case: Case, rng: random.Random) -> Spec:
    tiles = torch.arange(case.num_keys) // BLOCK_SIZE
    return {"attn_mask": tiles != rng.randint(1, int(tiles[-1]))}


@given
def _span_sees_ahead(case: Case, rng: random.Random) -> Spec | None:
    if not case.spec["is_causal"] or case.query.shape[2] == 1:
        return None
    first = rng.randrange(case.num_keys - 16)
    in_span = torch.isin(torch.arange(case.num_keys), torch.arange(first, first + 16))
    return faults.under(faults.bias_of(case).isfinite() | (in_span & in_span[:, None]))


@given
def _first_heads_scales(case: Case, rng: random.Random) -> Spec:
    return {name: case.spec[name][:1] for name in ("k_scale", "v_scale")}


def _stale_table(table: Tensor, num_used: int, rng: random.Random) -> None:
    table[num_used - 1] = 0


@given
def _lost_channels(case: Case, rng: random.Random) -> Spec:
    kept = torch.arange(case.query.shape[3]) < case.query.shape[3] - 4
    return {"query": case.query * kept}


@given
def _stale_value(case: Case, rng: random.Random) -> Spec:
    value = case.value.clone()
    value[:, :, -1] = value[:, :, rng.randrange(case.num_keys - 1)]
    return {"value": value}


@given
def _neighbours_values(case: Case, rng: random.Random) -> Spec:
    return {"value": case.value.roll(1, dims=2)}


@given
def _secretly_float8(case: Case, rng: random.Random) -> Spec:
    return {"key": case.key.to(torch.float8_e5m2), "value": case.value.to(torch.float8_e5m2)}


# Other forms of the kinds that are named by fitting.
FITTED = (
    Fault("first head's float8 scales for all", ("kv_scale",), ("float8",), _first_heads_scales),
    Fault(
        "sinks of other heads",
        ("sinks_wrong",),
        ("sinks",),
        changed("sinks", lambda sinks: sinks.roll(1)),
    ),
    Fault(
        "sinks in base 2",
        ("sinks_wrong",),
        ("sinks",),
        changed("sinks", lambda sinks: sinks / math.log(2)),
    ),
    Fault(
        "slopes in reverse order",
        ("alibi_wrong",),
        ("alibi",),
        changed("alibi_slopes", lambda slopes: slopes.flip(0)),
    ),
    Fault("slopes negated", ("alibi_wrong",), ("alibi",), changed("alibi_slopes", torch.neg)),
    Fault(
        "four parts averaged",
        ("split_merge",),
        WHOLE,
        faults.merged(_quarters, lambda logits: torch.zeros_like(logits[..., 0])),
    ),
    Fault(
        "parts weighted by their largest logit",
        ("split_merge",),
        WHOLE,
        faults.merged(faults.one_cut, lambda logits: logits.amax(-1)),
    ),
    Fault(
        "window twice as long",
        KEYS,
        ("window",),
        faults.starting_at(lambda at, size: at - 2 * size + 1),
    ),
    Fault("tile skipped", KEYS, WHOLE, _skipped_tile),
    Fault("text tokens see ahead", KEYS, ("plain",), _span_sees_ahead),
    Fault(
        "empty slots to the end of a block",
        KEYS,
        WHOLE,
        faults.with_empty_slots(lambda case: -case.num_keys % BLOCK_SIZE),
    ),
    Fault("last block not yet in the table", KEYS, ("paged",), faults.with_table(_stale_table)),
    Fault(
        "length cut to whole blocks",
        KEYS,
        ("paged",),
        faults.with_length(lambda length, rng: length // BLOCK_SIZE * BLOCK_SIZE),
    ),
)
# Kinds that no cause describes.
NAMELESS = (
    Fault("last channels of Q lost", (), ANY, _lost_channels),
    Fault("newest value stale", (), WHOLE, _stale_value),
    Fault("values one key late", (), ANY, _neighbours_values),
    Fault("cache secretly in float8", (), ANY, _secretly_float8),
    Fault("softcap of 30 added", (), ANY, faults.given_instead(softcap=30.0)),
    Fault("output 3% too large", (), ANY, faults.spoilt(lambda output: output * 1.03)),
)
