"""The faults on which thresholds were set, and the means to plant any fault."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from scripts.benchmarks.verdicts import kernels
from scripts.benchmarks.verdicts.cases import BLOCK_SIZE, Case, Spec

# Gives a case's output when the fault sits in a kernel.
Faulty = Callable[[kernels.Kernel], Tensor]
# Gives None where the fault cannot occur.
Planter = Callable[[Case, random.Random], Faulty | None]
ANY = ("plain", "window", "packed", "chunk")
WHOLE = ("plain", "chunk")
EXTENTS = ("everywhere", "one head", "one row")


@dataclass(frozen=True)
class Fault:
    name: str
    causes: tuple[str, ...]  # Any of them is right. None describes some faults.
    features: tuple[str, ...]
    plant: Planter


def given(changes: Callable[[Case, random.Random], Spec | None]) -> Planter:
    """The kernel is sound, but is given other arguments."""

    def plant(case: Case, rng: random.Random) -> Faulty | None:
        changed = changes(case, rng)
        return None if changed is None else lambda kernel: case.run(kernel, **changed)

    return plant


def given_instead(**changes: object) -> Planter:
    return given(lambda case, rng: changes)


def changed(name: str, change: Callable[[Tensor], Tensor]) -> Planter:
    return given(lambda case, rng: {name: change(case.spec[name])})


def spoilt(spoil: Callable[[Tensor], Tensor]) -> Planter:
    return lambda case, rng: lambda kernel: spoil(case.run(kernel))


def bias_of(case: Case) -> Tensor:
    """The case's masks, as one additive `[1, 1, L, S]`."""
    return kernels.dense_bias(case.query.shape[2], case.num_keys, case.spec)


def under(mask: Tensor) -> Spec:
    """The changes by which `mask` replaces all of a case's own."""
    return {"attn_mask": mask, "is_causal": None, "window": None, "seq_lens": None}


def positions(case: Case) -> Tensor:
    """Those of the queries, `[L, 1]`."""
    return torch.arange(case.query.shape[2])[:, None] + case.spec.get("query_offset", 0)


def starting_at(first_keys: Callable[[Tensor, int], Tensor]) -> Planter:
    """A causal window whose first key is a function of the positions and of its size."""

    def changes(case: Case, rng: random.Random) -> Spec | None:
        if not case.spec["is_causal"]:
            return None
        first = first_keys(positions(case), case.spec["window"])
        return {"window": None, "attn_mask": torch.arange(case.num_keys) >= first}

    return given(changes)


def merged(
    bounds: Callable[[Case, random.Random], list[int]], log_weight: Callable[[Tensor], Tensor]
) -> Planter:
    """The keys are cut at `bounds`. A part's weight comes from its logits, `[1, H, L, S]`."""

    def plant(case: Case, rng: random.Random) -> Faulty:
        part_of = torch.bucketize(
            torch.arange(case.num_keys), torch.tensor(bounds(case, rng)), right=True
        )
        masks = [part_of == part for part in part_of.unique()]
        logits = kernels.Inputs.of(case.query, case.key, case.value, case.spec).logits(
            torch.float64
        )
        parts = [logits.where(mask, -math.inf) for mask in masks]
        log_weights = [log_weight(part).where(part.isfinite().any(-1), -math.inf) for part in parts]
        shares = torch.stack(log_weights).softmax(dim=0)[..., None]

        def faulty(kernel: kernels.Kernel) -> Tensor:
            outputs = torch.stack([case.run(kernel, attn_mask=mask) for mask in masks])
            return (shares * outputs.nan_to_num(0)).sum(dim=0).to(outputs.dtype)

        return faulty

    return plant


def one_cut(case: Case, rng: random.Random) -> list[int]:
    return [rng.randint(8, case.num_keys - 8)]


def with_empty_slots(count: Callable[[Case], int]) -> Planter:
    def changes(case: Case, rng: random.Random) -> Spec:
        padding = (0, 0, 0, count(case))
        key = torch.nn.functional.pad(case.key, padding)
        value = torch.nn.functional.pad(case.value, padding)
        mask = torch.nn.functional.pad(bias_of(case), (0, count(case)))
        return under(mask) | {"key": key, "value": value}

    return given(changes)


def with_table(change: Callable[[Tensor, int, random.Random], None]) -> Planter:
    """`change` edits a block table, of which the case uses the given number of entries."""

    def changes(case: Case, rng: random.Random) -> Spec:
        table = case.cache.table.clone()
        change(table, math.ceil(case.num_keys / BLOCK_SIZE), rng)
        return case.cache.read(table, case.num_keys)

    return given(changes)


def with_length(length_of: Callable[[int, random.Random], int]) -> Planter:
    def changes(case: Case, rng: random.Random) -> Spec | None:
        length = length_of(case.num_keys, rng)
        num_rows = case.query.shape[2]
        if not num_rows <= length <= len(case.cache.table) * BLOCK_SIZE:
            return None
        return case.cache.read(case.cache.table, length) | {"query_offset": length - num_rows}

    return given(changes)


def _scaled(*factors: float) -> Planter:
    return given(lambda case, rng: {"scale": case.query.shape[3] ** -0.5 * rng.choice(factors)})


@given
def _window(case: Case, rng: random.Random) -> Spec:
    return {"window": case.spec["window"] + rng.choice([-1, 1])}


def _causal(was: bool) -> Planter:
    return given(
        lambda case, rng: {"is_causal": not was} if case.spec["is_causal"] == was else None
    )


@given
def _tiled_heads(case: Case, rng: random.Random) -> Spec | None:
    num_heads = case.query.shape[1]
    num_kv_heads = case.key.shape[1]
    if num_kv_heads == num_heads:
        return None
    return {"kv_heads": torch.arange(num_heads) % num_kv_heads}


@given
def _skipped_key(case: Case, rng: random.Random) -> Spec:
    return {"attn_mask": torch.arange(case.num_keys) != rng.randrange(1, case.num_keys)}


def _nan_in_pads(case: Case, rng: random.Random) -> Faulty:
    is_pad = positions(case) < case.num_pads
    return lambda kernel: case.run(kernel).masked_fill(is_pad, math.nan)


def _other_block(table: Tensor, num_used: int, rng: random.Random) -> None:
    table[rng.randrange(num_used)] = rng.randrange(len(table))


# Named by trying a list of candidates, or a scale.
LISTED = (
    Fault("images see each other", ("mask_dropped",), ("packed",), given_instead(seq_lens=None)),
    Fault("padding is attended", ("mask_dropped",), ("padded",), given_instead(attn_mask=None)),
    Fault(
        "mask inverted", ("mask_inverted",), ("padded",), changed("attn_mask", torch.logical_not)
    ),
    Fault(
        "mask added as 1 and 0",
        ("mask_added_as_number",),
        ("padded",),
        changed("attn_mask", Tensor.float),
    ),
    Fault("causal mask dropped", ("causal_dropped",), ("plain", "packed"), _causal(True)),
    Fault("causal mask added", ("causal_spurious",), ("plain", "packed"), _causal(False)),
    Fault("top-left triangle", ("causal_misaligned",), ("chunk",), given_instead(query_offset=0)),
    Fault("window dropped", ("window_dropped",), ("window",), given_instead(window=None)),
    Fault("window off by one", ("window_off_by_one",), ("window",), _window),
    Fault("long window off by one", ("window_off_by_one",), ("long_window",), _window),
    Fault("scale far off", ("scale",), ANY, _scaled(0.5, math.sqrt(0.5), math.sqrt(2), 8)),
    Fault("scale off by 1%", ("scale",), ANY, _scaled(0.99, 1.01)),
    Fault("softcap dropped", ("softcap_dropped",), ("softcap",), given_instead(softcap=None)),
    Fault("sinks dropped", ("sinks_dropped",), ("sinks",), given_instead(sinks=None)),
    Fault("KV heads tiled", ("gqa_order",), ANY, _tiled_heads),
    Fault("output left at zero", ("output_unwritten",), ANY, spoilt(torch.zeros_like)),
    Fault("output is NaN", ("non_finite",), ANY, spoilt(lambda output: output * math.nan)),
    Fault("channels shifted", (), ANY, spoilt(lambda output: output.roll(1, dims=-1))),
)
KEYS = ("wrong_keys",)
# Named by fitting runs of keys, weights, sinks, slopes or scales.
FITTED = (
    Fault(
        "float8 scales ignored",
        ("kv_scale",),
        ("float8",),
        given_instead(k_scale=None, v_scale=None),
    ),
    Fault(
        "sinks counted twice",
        ("sinks_wrong",),
        ("sinks",),
        changed("sinks", lambda sinks: sinks + math.log(2)),
    ),
    Fault(
        "base-2 log-sum read as natural",
        ("split_merge",),
        WHOLE,
        merged(one_cut, lambda logits: logits.logsumexp(-1) / math.log(2)),
    ),
    Fault(
        "slopes of other heads",
        ("alibi_wrong",),
        ("alibi",),
        changed("alibi_slopes", lambda slopes: slopes * 16),
    ),
    Fault(
        "chunks for a window", KEYS, ("window",), starting_at(lambda at, size: at // size * size)
    ),
    Fault(
        "window in whole blocks",
        KEYS,
        ("window",),
        starting_at(lambda at, size: (at - size + 1) // BLOCK_SIZE * BLOCK_SIZE),
    ),
    Fault("one empty slot too many", KEYS, ANY, with_empty_slots(lambda case: 1)),
    Fault("one key skipped", KEYS, WHOLE, _skipped_key),
    Fault(
        "image tokens are causal",
        ("wrong_keys", "causal_spurious"),
        ("image",),
        given_instead(attn_mask=None, is_causal=True),
    ),
    Fault("NaN in rows without keys", ("non_finite",), ("left_padded",), _nan_in_pads),
    Fault("wrong block", KEYS, ("paged",), with_table(_other_block)),
    Fault(
        "wrong length",
        KEYS,
        ("paged",),
        with_length(lambda length, rng: length + rng.choice([-7, -1, 1, 5])),
    ),
)


def region(case: Case, extent: str, rng: random.Random) -> Tensor:
    """Where a fault strikes, `[1, H, L, 1]`. One row means that row in every head."""
    _, num_heads, num_rows, _ = case.query.shape
    struck = torch.zeros(1, num_heads, num_rows, 1, dtype=torch.bool)
    heads = rng.randrange(num_heads) if extent == "one head" else slice(None)
    rows = rng.randrange(num_rows) if extent == "one row" else slice(None)
    struck[:, heads, rows] = True
    return struck


def counts(sound: Tensor, faulty: Tensor, dtype: torch.dtype) -> bool:
    """Whether, in float64, the fault moves a row by four roundoffs and 1e-4 of its norm."""
    threshold = max(4 * torch.finfo(dtype).eps / 2, 1e-4)
    return not ((faulty - sound).norm(dim=-1) <= threshold * sound.norm(dim=-1)).all()
