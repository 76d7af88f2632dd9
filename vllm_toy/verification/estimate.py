"""What a run of `verify` will cost in time, memory and disk. It needs neither torch nor a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_toy.verification.exchange import MAX_SCORED, TOKENS_IN_A_GROUP, Depth

_FLOAT32 = 4
_PASSES = 3.3  # The cost of judging a whole request, in plain float32 passes.
_SAMPLED_ROWS = 250
_SAMPLED_PASSES = 2
_SHARE_OF_RATE = 0.6  # Of one large product's rate, what a model's pass reaches.
_PARAMETERS_READ_A_SECOND = 5e8
_SECONDS_A_LAYER_AND_REQUEST = 0.02  # In Python, whatever the sizes.
_BASE_MEMORY = 2**30  # torch, transformers, and what the allocator keeps.
_LIVE_ROWS = 48  # Of the hidden size, that each token of a group holds at the peak.
_LIVE_LOGITS = 8  # Copies of a request's logits.
# The different rows of the hidden size that an eager layer gives for a token: the stream and the
# norm's result before attention and before the MLP, and the results of those two.
_HIDDEN_ROWS = 6


@dataclass(frozen=True)
class ModelSize:
    layers: int
    hidden: int
    query_width: int  # Heads times their size.
    kv_width: int  # Of K, and again of V.
    vocabulary: int
    parameters: int  # In the layers, with every expert.
    active_parameters: int  # Of those, the ones that one token is multiplied with.
    peak_weight_bytes: int
    value_bytes: int = 2  # Of one number in the engine.
    whole_up_to: int = 2500  # Of a longer prompt, only a sample of the rows is judged.


class RequestSize(NamedTuple):
    prompt: int  # In tokens.
    generated: int
    depth: str = Depth.PARTS

    @property
    def length(self) -> int:
        return self.prompt + self.generated


@dataclass(frozen=True)
class Estimate:
    """The cost of judging one engine, and the size of its recording. Sizes are in bytes."""

    seconds: float
    memory: int
    disk: int
    # With less than these it surely fails.
    least_memory: int
    least_disk: int


def estimate(
    model: ModelSize, requests: Sequence[RequestSize], is_eager: bool, flops: float
) -> Estimate:
    """Estimate a run. `flops` is the reference device's rate in float32 products, a second."""
    requests = [x for x in requests if x.depth != Depth.NONE]
    lengths = [x.length for x in requests]
    short = [x for x in requests if x.prompt <= model.whole_up_to]
    whole = [x.length for x in short]
    long = [x for x in requests if x.prompt > model.whole_up_to]
    sampled = [(_SAMPLED_ROWS + x.generated, x.length) for x in long]

    def forward(rows: int, length: int) -> float:
        attention = 2 * model.layers * model.query_width * length  # A row sees half of the keys.
        head = 2 * model.hidden * model.vocabulary * min(rows, MAX_SCORED)
        return rows * (2 * model.active_parameters + attention) + head

    passes = [_PASSES if x.depth == Depth.PARTS else 1 for x in short]
    work = sum(count * forward(x, x) for count, x in zip(passes, whole, strict=True))
    work += _SAMPLED_PASSES * sum(forward(rows, length) for rows, length in sampled)
    groups = math.ceil(sum(whole) / TOKENS_IN_A_GROUP) + len(sampled)
    seconds = (
        work / (_SHARE_OF_RATE * flops)
        + groups * model.parameters / _PARAMETERS_READ_A_SECOND
        + _SECONDS_A_LAYER_AND_REQUEST * model.layers * (sum(passes) / _PASSES + len(sampled))
    )

    group = max([min(sum(whole), TOKENS_IN_A_GROUP), *whole, *(rows for rows, _ in sampled)])
    history = _FLOAT32 * 2 * model.kv_width * max(lengths, default=0)  # Of one layer.
    values = _LIVE_ROWS * group * model.hidden + _LIVE_LOGITS * MAX_SCORED * model.vocabulary
    memory = _BASE_MEMORY + model.peak_weight_bytes + 2 * history + _FLOAT32 * values

    rows = sum(whole) + sum(rows for rows, _ in sampled)
    row_width = 2 * model.query_width + (_HIDDEN_ROWS * model.hidden if is_eager else 0)
    in_a_layer = rows * row_width + 2 * model.kv_width * sum(lengths)
    disk = model.layers * model.value_bytes * in_a_layer
    # Some families have fewer or narrower keys than their widths say, and equal rows share a file.
    return Estimate(seconds, memory, disk, model.peak_weight_bytes, disk // 4)


def size_in_words(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB")
    return f"{size / unit:,.{0 if size >= 10 * unit else 1}f} {name}"


def time_in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
