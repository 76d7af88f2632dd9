"""Generates greedily, and compares the cache with a full recomputation after each token."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_toy.errors import InputError, UnsupportedError
from vllm_toy.oracle.precision import drift_limit, drift_roundoff
from vllm_toy.workbench.evaluation import Evaluation, evaluate_run
from vllm_toy.workbench.finder import AttentionFinder
from vllm_toy.workbench.graph import OpGraph
from vllm_toy.workbench.tracing import HookedModel, ModelInputs, without_dropout_or_cache

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.modeling_outputs import CausalLMOutputWithPast


@dataclass(frozen=True, eq=False)
class GenerationStep:
    """One generated token, with the cache after it and how that compares."""

    token: int  # The one that this step chose.
    # By block, [kv_heads, tokens, D]: the cache after this step.
    keys: list[Tensor] = field(repr=False)
    values: list[Tensor] = field(repr=False)
    evaluation: Evaluation = field(repr=False)  # Of this step's attention calls.
    difference: float  # The largest relative difference from the recomputation.
    mismatch: str | None  # The first place where that is more than rounding explains.


@dataclass(frozen=True)
class _CacheSnapshot:
    """The cache and the last logits after a forward pass."""

    keys: list[Tensor]  # By block, [kv_heads, tokens, D].
    values: list[Tensor]
    logits: Tensor  # [1, 1, vocabulary], of the last token.

    @classmethod
    def of(cls, output: "CausalLMOutputWithPast") -> "_CacheSnapshot":
        blocks = output.past_key_values.layers
        if any(getattr(block, "keys", None) is None for block in blocks):
            raise UnsupportedError(
                "generate needs keys and values in every block, and this model has other state"
            )
        return cls(
            keys=[block.keys[0].clone() for block in blocks],
            values=[block.values[0].clone() for block in blocks],
            logits=output.logits[:, -1:],
        )

    def by_place(self) -> dict[str, Tensor]:
        """The tensors by description, in the order in which the model computes them."""
        places = {}
        for block in range(len(self.keys)):
            places[f"the keys of block {block}"] = self.keys[block]
            places[f"the values of block {block}"] = self.values[block]
        places["the logits"] = self.logits
        return places


def generate_steps(
    model: "PreTrainedModel", input_ids: Tensor, max_new_tokens: int
) -> Iterator[GenerationStep]:
    """Yield a step for each new token. `input_ids` is `[1, tokens]`."""
    if input_ids.ndim != 2 or len(input_ids) != 1 or not input_ids.numel():
        raise InputError(f"input_ids must be [1, tokens], not {list(input_ids.shape)}")
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise InputError(
            f"{type(model).__name__} cannot generate; load it with AutoModelForCausalLM"
        )
    tokens = input_ids
    new_tokens = input_ids  # Those that the cache does not hold yet.
    cache = None
    for _ in range(max_new_tokens):
        inputs = ModelInputs(
            (), {"input_ids": new_tokens, "past_key_values": cache, "use_cache": True}
        )
        finder = AttentionFinder()
        graph = OpGraph(keep=(), max_bytes=0)
        output: CausalLMOutputWithPast = HookedModel(model).run(inputs, graph, finder)
        cache = output.past_key_values
        cached = _CacheSnapshot.of(output)
        full = _recompute(model, tokens)

        differences = _differences(cached, full)
        limit = drift_limit(drift_roundoff(model.dtype), len(full.keys))
        mismatches = (place for place, difference in differences.items() if difference > limit)
        new_tokens = cached.logits.argmax(dim=-1)
        yield GenerationStep(
            token=int(new_tokens),
            keys=cached.keys,
            values=cached.values,
            evaluation=evaluate_run(model, graph.nodes, finder.calls),
            difference=max(differences.values()),
            mismatch=next(mismatches, None),
        )
        tokens = torch.cat([tokens, new_tokens], dim=1)


def _recompute(model: "PreTrainedModel", tokens: Tensor) -> _CacheSnapshot:
    with without_dropout_or_cache(model), torch.inference_mode():
        output = model(input_ids=tokens, use_cache=True)
    return _CacheSnapshot.of(output)


def _differences(cached: _CacheSnapshot, full: _CacheSnapshot) -> dict[str, float]:
    held = cached.by_place()
    return {place: _difference(held[place], x) for place, x in full.by_place().items()}


def _difference(cached: Tensor, full: Tensor) -> float:
    """The largest relative difference of any token. Tensors are `[heads, tokens, D]`."""
    if cached.shape != full.shape:
        return torch.inf
    error = torch.linalg.vector_norm(cached.double() - full.double(), dim=(0, 2))
    size = torch.linalg.vector_norm(full.double(), dim=(0, 2))
    relative = error / size.clamp(min=1e-30)
    return float(relative.nan_to_num(torch.inf).max())
