"""Attention's usual faults, tried on the reference, for a kernel whose tensors are not known."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.modules.case import inputs_in
from vllm_toy.oracle.modules.diagnosis.isolated import Change, Isolated
from vllm_toy.oracle.modules.diagnosis.target import Fit, is_about
from vllm_toy.oracle.modules.replay import scale_of
from vllm_toy.reference.checkpoint import rope_parameters_of
from vllm_toy.reference.positions import SECONDS, rope_table
from vllm_toy.reference.run import Attended, Attending, Observer

_TABLE = "position_embeddings"  # transformers' name for RoPE's cosines and sines.


class _Listener(Observer):
    def __init__(self) -> None:
        self.calls: list[Attended] = []

    def attended(self, call: Attended) -> None:
        self.calls.append(call)


class _Altered(Observer):
    def __init__(self, alter: Callable[[Attending], Attending]) -> None:
        self._alter = alter

    def attending(self, call: Attending) -> Attending:
        return self._alter(call)


class _HeadsTakeTurns(Observer):
    """Query head h reads KV head h % Hkv."""

    def __init__(self, num_heads: int, num_kv_heads: int) -> None:
        self._order = torch.arange(num_heads).view(-1, num_kv_heads).T.flatten()

    def attending(self, call: Attending) -> Attending:
        return call._replace(query=call.query[:, self._order])

    def attended(self, call: Attended) -> None:
        call.output.copy_(call.output[:, :, self._order.argsort()])


def _with(**fields: object) -> Change:
    return Change(observer=_Altered(lambda call: call._replace(**fields)))  # type: ignore[arg-type]


def only_call(
    part: Isolated, keywords: Mapping[str, object] | None = None, seed: int | None = None
) -> Attended | None:
    """The part's call of attention's core, if it makes exactly one."""
    listener = _Listener()
    part.run(Change(keywords=keywords or {}, observer=listener), seed)
    return listener.calls[0] if len(listener.calls) == 1 else None


def visible_in(call: Attended) -> Tensor | None:
    """The call's mask as booleans, `[B or 1, H or 1, L, S]`."""
    if call.mask is None or call.mask.dtype == torch.bool:
        return call.mask
    return call.mask > torch.finfo(torch.float16).min / 2


def kernel_fits(part: Isolated, call: Attended) -> Iterator[Fit]:
    yield from _scale_fits(part, call)
    _, num_heads, num_rows, _ = call.query.shape
    num_kv_heads = call.key.shape[1]
    if 1 < num_kv_heads < num_heads:
        change = Change(observer=_HeadsTakeTurns(num_heads, num_kv_heads))
        yield part.fit("gqa_order", "query heads take turns over the KV heads", change)
    if call.options.get("softcap"):
        change = _with(options={**call.options, "softcap": None})
        yield part.fit("softcap_dropped", "the softcap is ignored", change)

    visible = visible_in(call)
    causal = torch.ones(1, 1, num_rows, num_rows, dtype=torch.bool).tril()
    if visible is None or (visible & ~causal).any():
        yield part.fit("causal_spurious", "attention is causal", _with(mask=causal))
        if visible is not None:
            yield part.fit("mask_dropped", "the mask is ignored", _with(mask=None))
        return
    yield part.fit("causal_dropped", "attention is not causal", _with(mask=None))
    if (causal & ~visible).any():
        yield part.fit("window_dropped", "the window is ignored", _with(mask=causal))


def _scale_fits(part: Isolated, call: Attended) -> Iterator[Fit]:
    def scaled(factor: float) -> Change:
        return Change(observer=_Altered(lambda x: x._replace(query=factor * x.query)))

    factor = part.best_factor(scaled)
    if factor is None:
        return
    meant = scale_of(call)
    condition = f"the scale is {factor * meant:.4g}, not {meant:.4g}"
    if is_about(factor * meant, call.query.shape[-1] ** -0.5):
        condition += ": plain head size ** -0.5, without the model's own factor"
    yield part.fit("scale", condition, scaled(factor))


class _Table(NamedTuple):
    cause: str
    condition: str
    cos: Tensor
    sin: Tensor


def rope_fits(part: Isolated, call: Attended) -> Iterator[Fit]:
    """Try wrong rotations. A fault of decode alone leaves the prompt's keys as they should be."""
    table = part.keywords.get(_TABLE)
    if not isinstance(table, tuple) or len(table) != 2:
        return
    failure = part.failure
    in_decode = bool(failure.errors.is_decode[failure.wrong].all())
    first = failure.spec.prompt_length if in_decode else 0
    when = ", in decode only" if in_decode else ""

    def from_first(right: Tensor, wrong: Tensor) -> Tensor:
        return torch.cat([right[:, :, :first], wrong[:, :, first:]], dim=2)

    for cause, condition, other in _other_rotations(part, *table):
        query = from_first(call.query, other.query)
        key = from_first(call.key, other.key)
        yield part.fit(cause, f"{condition}{when}", _with(query=query, key=key))
        yield part.fit(cause, f"{condition}, for the queries{when}", _with(query=query))
        yield part.fit(cause, f"{condition}, for the keys{when}", _with(key=key))


def _other_rotations(
    part: Isolated, cos: Tensor, sin: Tensor
) -> Iterator[tuple[str, str, Attended]]:
    for table in _other_tables(part, cos, sin):
        other = only_call(part, {_TABLE: (table.cos, table.sin)})
        if other is not None:
            yield table.cause, table.condition, other
    config = getattr(part.module, "config", None)
    if config is None or not isinstance(getattr(config, "rope_interleave", None), bool):
        return
    config.rope_interleave = not config.rope_interleave
    try:
        other = only_call(part)
    finally:
        config.rope_interleave = not config.rope_interleave
    if other is not None:
        yield "rope_pairing", "RoPE pairs the wrong channels", other


def _other_video_times(part: Isolated) -> Iterator[_Table]:
    """Under M-RoPE, frames stand at their times, which follow from the video's rate."""
    inputs = inputs_in(part.failure.tensors)
    if SECONDS not in inputs or not part.is_in_decoder:
        return
    model = part.failure.reference.model
    seconds = inputs[SECONDS]
    right = " and ".join(f"{x:.4g}" for x in seconds.tolist())
    wrong_seconds = {
        "counts as one second": torch.ones_like(seconds),
        "counts whole seconds only": seconds.floor(),
    }
    for words, wrong in wrong_seconds.items():
        if not torch.equal(wrong, seconds):
            cos, sin = rope_table(model, inputs | {SECONDS: wrong}, part.hidden)
            condition = f"each pair of a video's frames {words}, where it spans {right} seconds"
            yield _Table("rope_grid", condition, cos, sin)


def _other_tables(part: Isolated, cos: Tensor, sin: Tensor) -> Iterator[_Table]:
    yield _Table("rope_missing", "nothing is rotated", torch.ones_like(cos), torch.zeros_like(sin))
    yield from _other_video_times(part)
    factor = float(torch.hypot(cos, sin).median())
    if not is_about(factor, 1):
        words = f"RoPE's attention factor of {factor:.4g}"
        yield _Table("rope_scaling", f"{words} is left out", cos / factor, sin / factor)
        yield _Table("rope_scaling", f"{words} is applied twice", cos * factor, sin * factor)
    rope = rope_parameters_of(getattr(part.module, "config", None))
    if rope.get("rope_type", "default") == "default" or "rope_theta" not in rope:
        return
    num_pairs = cos.shape[-1] // 2
    frequencies = rope["rope_theta"] ** -(torch.arange(num_pairs) / num_pairs)
    angles = torch.arange(cos.shape[-2])[:, None] * frequencies.repeat(2)
    condition = f"RoPE's {rope['rope_type']} scaling is ignored"
    yield _Table(
        "rope_scaling", condition, angles.cos().expand_as(cos), angles.sin().expand_as(sin)
    )
