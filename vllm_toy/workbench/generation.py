"""Follows greedy generation token by token, and holds the cache against a full recomputation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vllm_toy.compare.limits import fresh_limit, roundoff
from vllm_toy.errors import InputError
from vllm_toy.workbench.evaluation import Evaluation, evaluate
from vllm_toy.workbench.finder import Finder
from vllm_toy.workbench.running import Hooked, for_inspection
from vllm_toy.workbench.tape import Tape


@dataclass(frozen=True, eq=False)
class GenerationStep:
    token: int  # The one that this step chose.
    # By block, [kv_heads, tokens, D]: the cache after this step.
    keys: list[Tensor] = field(repr=False)
    values: list[Tensor] = field(repr=False)
    evaluation: Evaluation = field(repr=False)  # Of this step's attention calls.
    difference: float  # The largest relative difference from the recomputation.
    mismatch: str | None  # The first place where that is more than rounding explains.


def _difference(cached: Tensor, full: Tensor) -> float:
    """In the token where it is largest. Tensors are `[heads, tokens, D]`."""
    if cached.shape != full.shape:
        return torch.inf
    error, size = (
        torch.linalg.vector_norm(x, dim=(0, 2))
        for x in (cached.double() - full.double(), full.double())
    )
    return float((error / size.clamp(min=1e-30)).nan_to_num(torch.inf).max())


def _cache_tensors(output: Any) -> dict[str, Tensor]:
    layers = output.past_key_values.layers
    return {
        f"the {kind} of block {n}": getattr(layer, kind)[0].clone()
        for n, layer in enumerate(layers)
        for kind in ("keys", "values")
    }


def follow(model: Any, input_ids: Tensor, max_new_tokens: int) -> Iterator[GenerationStep]:
    if input_ids.ndim != 2 or len(input_ids) != 1 or not input_ids.numel():
        raise InputError(f"input_ids must be [1, tokens], not {list(input_ids.shape)}")
    if not getattr(model, "can_generate", lambda: False)():
        raise InputError(
            f"{type(model).__name__} cannot generate; load it with AutoModelForCausalLM"
        )
    tokens, fresh, cache = input_ids, input_ids, None
    for _ in range(max_new_tokens):
        inputs, finder = {"input_ids": fresh, "past_key_values": cache, "use_cache": True}, Finder()
        output = Hooked(model)((), inputs, Tape((), 0), finder)
        with for_inspection(model), torch.inference_mode():
            again = model(input_ids=tokens, use_cache=True)
        cached, full = (
            _cache_tensors(x) | {"the logits": x.logits[:, -1:]} for x in (output, again)
        )
        differences = {place: _difference(cached[place], full[place]) for place in full}
        limit = fresh_limit(roundoff(model.dtype), len(full) // 2)
        held = list(cached.values())[:-1]
        fresh, cache = output.logits[:, -1:].argmax(dim=-1), output.past_key_values
        yield GenerationStep(
            token=int(fresh),
            keys=held[0::2],
            values=held[1::2],
            evaluation=Evaluation([evaluate(call, None, is_causal=True) for call in finder.calls]),
            difference=max(differences.values()),
            mismatch=next(
                (place for place, difference in differences.items() if difference > limit), None
            ),
        )
        tokens = torch.cat([tokens, fresh], dim=1)
