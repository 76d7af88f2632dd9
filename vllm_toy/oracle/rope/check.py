"""The verdict on a rotary position embedding, 1D or 2D."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle import pattern
from vllm_toy.oracle.finding import Finding, Location, Numbering, Verdict
from vllm_toy.oracle.keywords import parse_keywords
from vllm_toy.oracle.precision import BFLOAT16, FLOAT16, Precision, working_precision
from vllm_toy.oracle.rope.exact import Rotation, faults
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.oracle.tensors import as_float_tensor

# Rotating in the working format rounds the table, the products and their sum.
_TIGHT_MARGIN = 2.5
# Truncating instead doubles each of them.
_COARSE_MARGIN = 6.0
# Units of float32 roundoff in an angle: its exponent, power, reciprocal and product are rounded.
_ANGLE_ERROR = 8.0


@dataclass(frozen=True)
class _Pairs:
    """Query heads, then key heads, before and after the rotation: `[B, N, H, D]` float64."""

    before: Tensor
    after: Tensor
    precision: Precision

    def ratio(self, rotation: Rotation, margin: float = _TIGHT_MARGIN) -> Tensor:
        """Each row's error over its budget, `[B, N, H]`."""
        result = self.precision.result
        error = (self.after - rotation.apply(self.before)).norm(dim=-1)
        drift = rotation.pairs(self.before).abs() * rotation.angle_sizes()[:, None]
        budget = (
            margin
            * result.roundoff
            * (self.before.norm(dim=-1) + result.tiny * self.before.shape[-1])
        )
        budget += _ANGLE_ERROR * self.precision.accumulator_roundoff * drift.norm(dim=-1)
        ratio = (error / budget).nan_to_num_(torch.inf, torch.inf)
        return ratio.where(self.before.isfinite().all(dim=-1), 0)

    def with_best_offset(self, rotation: Rotation) -> Rotation:
        """Add to each sequence the constant phase that fits best. Attention cannot see it."""
        agreement = rotation.pairs(self.after) * rotation.pairs(rotation.apply(self.before)).conj()
        per_row = agreement.nan_to_num_(0, 0, 0).sum(dim=(0, 2))
        phases = torch.stack([part.sum(dim=0) for part in per_row.split(rotation.seq_lens)]).angle()
        lengths = torch.tensor(rotation.seq_lens)
        return dataclasses.replace(rotation, phase=phases.repeat_interleave(lengths, dim=0))


def _explanations(
    pairs: _Pairs, rotation: Rotation, wrong: Tensor
) -> Iterator[tuple[Verdict, str, str]]:
    def matches(other: Rotation) -> bool:
        return bool(pairs.ratio(other)[wrong].max() <= 1)

    for cause, condition, other in faults(rotation):
        if matches(other):
            yield Verdict.BUG, cause, f"Matches within rounding if {condition}."
    if not pairs.after[wrong].any():
        yield Verdict.BUG, "rope_missing", "The wrong rows are zero, as from a table never filled."
    if not pairs.after[wrong].isfinite().all():
        yield (
            Verdict.BUG,
            "non_finite",
            "The output holds NaN or infinity where the input is finite.",
        )
    for precision in (BFLOAT16, FLOAT16):
        for parts in ("positions, frequencies and angles", "angles", "frequencies", "positions"):
            if matches(dataclasses.replace(rotation, rounding=(precision, parts))):
                positions = rotation.positions
                merged = "positions" in parts or "angles" in parts
                merged &= not torch.equal(precision.round(positions), positions)
                evidence = f"Matches within rounding if {parts} are rounded to {precision.name}"
                evidence += ", which cannot tell neighbouring positions apart." if merged else "."
                verdict = Verdict.BUG if merged else Verdict.PRECISION_LOSS
                yield verdict, "rope_low_precision", f"{evidence} Compute the angles in float32."


def _judge(
    before: Sequence[Tensor],
    after: Sequence[Tensor],
    rotation: Rotation,
    dtype: object,
    first: Numbering,
) -> Finding:
    """`before` and `after` hold the query and the key, each `[..., N, H, D]`."""
    precision = working_precision(dtype, (*before, *after))
    if not before[0].numel():
        return Finding(Verdict.UNCHECKED, evidence=("The tensors are empty.",))
    x, y = (
        torch.cat([t.cpu().double().reshape(-1, *t.shape[-3:]) for t in side], dim=2)
        for side in (before, after)
    )
    pairs, finite = _Pairs(x, y, precision), x.isfinite().all(dim=-1)
    health = () if finite.all() else ("non_finite_input",)
    if not finite.any():
        return Finding(Verdict.UNCHECKED, health=health, evidence=("No row has finite inputs.",))

    verdict, found = Verdict.ROUNDING, dict[str, str]()
    notes = []
    ratio = pairs.ratio(rotation)
    if ratio.max() > 1 and rotation.seq_lens:
        offset = pairs.with_best_offset(rotation)
        if (offset_ratio := pairs.ratio(offset)).max() <= 1:
            rotation, ratio = offset, offset_ratio
            notes.append(
                "Positions are shifted by a constant per sequence, which attention cannot see."
            )
    # Query heads and key heads of one number share a line of the report.
    num_heads = before[0].shape[-2]
    by_head = (
        ratio[..., :num_heads]
        .maximum(ratio[..., num_heads:].repeat_interleave(num_heads // before[1].shape[-2], dim=-1))
        .transpose(1, 2)
    )
    if ratio.max() > 1:
        explanations = list(_explanations(pairs, rotation, ratio > 1))
        coarse = pairs.ratio(rotation, _COARSE_MARGIN).max() <= 1
        if not explanations and coarse:
            advice = (
                "The error is of the size that truncation gives. Rotate in float32 and round once."
            )
            explanations = [(Verdict.PRECISION_LOSS, "rope_low_precision", advice)]
        explanations = explanations or [(Verdict.BUG, "unexplained", "No known fault matches.")]
        verdict = explanations[0][0]
        for _, cause, evidence in explanations:
            found.setdefault(cause, evidence)
        sides = {"the query": ratio[..., :num_heads], "the key": ratio[..., num_heads:]}
        if len(affected := [name for name, side in sides.items() if side.max() > 1]) == 1:
            notes.append(f"Only {affected[0]} is affected.")
        notes.append(pattern.describe(by_head > 1, torch.arange(x.shape[1]), first))

    batch, head, row = (int(i) for i in torch.unravel_index(by_head.argmax(), by_head.shape))
    expected = rotation.apply(x)[finite]
    error = (y[finite] - expected).nan_to_num_(torch.inf, torch.inf, torch.inf)
    unrotated = _Pairs(x, x, precision).ratio(rotation).max() <= 1
    return Finding(
        verdict=verdict,
        causes=tuple(found),
        health=health,
        max_abs_error=float(error.abs().max()),
        relative_error=float((error.norm() / expected.norm()).nan_to_num(0, torch.inf)),
        budget_ratio=float(ratio.max()),
        worst=Location(batch, first.head + head, first.row + row),
        evidence=(*found.values(), *notes),
        not_exercised=("rotation",) if unrotated else (),
        rows=int(finite[..., :num_heads].sum()),
        head_ratios=tuple(by_head.amax(dim=(0, 2)).tolist()),
        dtype=precision.name,
    )


def _frequencies(spec: RopeSpec, head_size: int) -> Tensor:
    if spec.inv_freq is not None:
        frequencies = torch.tensor(spec.inv_freq, dtype=torch.float64)
    else:
        width = spec.rotary_dim or head_size
        if width % 2:
            raise InputError(f"RoPE needs an even number of channels, not {width}")
        frequencies = spec.theta ** -(torch.arange(0, width, 2).double() / width)
    if not 0 < 2 * len(frequencies) <= head_size:
        raise InputError(f"{len(frequencies)} frequencies do not fit a head size of {head_size}")
    return frequencies


def _rotation(spec: RopeSpec, num_rows: int, head_size: int) -> Rotation:
    if (spec.positions is None) == (spec.grids is None):
        raise InputError("give either positions (1D RoPE) or grids (2D RoPE)")
    frequencies = _frequencies(spec, head_size)
    if spec.grids is not None:
        num_patches = sum(rows * columns for rows, columns in spec.grids)
        if num_patches != num_rows or len(frequencies) % 2:
            raise InputError(
                f"grids must cover the {num_rows} patches, and 4 must divide the head size"
            )
        return Rotation.for_images(spec.grids, frequencies, spec.interleaved)
    positions = torch.tensor(spec.positions, dtype=torch.float64)
    if len(positions) != num_rows:
        raise InputError(f"positions must be [{num_rows}], not {list(positions.shape)}")
    return Rotation.for_positions(positions, frequencies, spec.interleaved)


@torch.no_grad()
def examine(
    query: object,
    key: object,
    rotated_query: object,
    rotated_key: object,
    spec: RopeSpec,
    numbering: Numbering | None = None,
) -> Finding:
    """`check_rope`, behind the door."""
    named = {"query": query, "key": key, "rotated_query": rotated_query, "rotated_key": rotated_key}
    q, k, rotated_q, rotated_k = (as_float_tensor(name, x) for name, x in named.items())
    if not (
        q.ndim == k.ndim >= 3
        and (q.shape, k.shape) == (rotated_q.shape, rotated_k.shape)
        and (*q.shape[:-2], q.shape[-1]) == (*k.shape[:-2], k.shape[-1])
        and k.shape[-2]
        and not q.shape[-2] % k.shape[-2]
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, rotated_q, rotated_k))
        raise InputError(f"the tensors must be [..., N, H, D] and agree; got {shapes}")
    rotation = _rotation(spec, num_rows=q.shape[-3], head_size=q.shape[-1])
    return _judge((q, k), (rotated_q, rotated_k), rotation, spec.dtype, numbering or Numbering())


def check_rope(
    query: object,
    key: object,
    rotated_query: object,
    rotated_key: object,
    *,
    positions: object = None,
    grids: Sequence[Sequence[int]] | None = None,
    theta: float = 10000.0,
    interleaved: bool = True,
    rotary_dim: int | None = None,
    inv_freq: object = None,
    dtype: object = None,
    numbering: Numbering | None = None,
) -> Finding:
    """Say whether a rotation differs from the exact one by rounding or by a bug, and why.

    Tensors are `[..., N, H, D]`. Give `positions`, `[N]`, for 1D RoPE, or `grids`, the (rows,
    columns) of each packed image, for Pixtral's 2D RoPE.
    """
    keywords = {
        "positions": positions,
        "grids": grids,
        "theta": theta,
        "interleaved": bool(interleaved),
        "rotary_dim": rotary_dim,
        "inv_freq": inv_freq,
        "dtype": dtype,
    }
    spec = parse_keywords(RopeSpec, keywords)
    return examine(query, key, rotated_query, rotated_key, spec, numbering)
