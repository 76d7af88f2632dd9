"""Follows greedy generation token by token, and holds the cache against a full recomputation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_toy.errors import InputError, UnsupportedError
from vllm_toy.oracle.between_runs import fresh_limit, roundoff
from vllm_toy.workbench.evaluation import Evaluation, evaluate_run
from vllm_toy.workbench.finder import Finder
from vllm_toy.workbench.tracing import Hooked
from vllm_toy.workbench.inspection import Inputs, for_inspection
from vllm_toy.workbench.graph import Tape

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.modeling_outputs import CausalLMOutputWithPast


@dataclass(frozen=True, eq=False)
class GenerationStep:
    token: int  # The one that this step chose.
    # By block, [kv_heads, tokens, D]: the cache after this step.
    keys: list[Tensor] = field(repr=False)
    values: list[Tensor] = field(repr=False)
    evaluation: Evaluation = field(repr=False)  # Of this step's attention calls.
    difference: float  # The largest relative difference from the recomputation.
    mismatch: str | None  # The first place where that is more than rounding explains.


@dataclass(frozen=True)
class _Snapshot:
    """What a forward pass left behind."""

    keys: list[Tensor]  # By block, [kv_heads, tokens, D].
    values: list[Tensor]
    logits: Tensor  # [1, 1, vocabulary], of the last token.

    @classmethod
    def of(cls, output: "CausalLMOutputWithPast") -> "_Snapshot":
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
        """In the order in which the model computes them."""
        places = {}
        for block in range(len(self.keys)):
            places[f"the keys of block {block}"] = self.keys[block]
            places[f"the values of block {block}"] = self.values[block]
        places["the logits"] = self.logits
        return places


def _difference(cached: Tensor, full: Tensor) -> float:
    """In the token where it is largest. Tensors are `[heads, tokens, D]`."""
    if cached.shape != full.shape:
        return torch.inf
    error = torch.linalg.vector_norm(cached.double() - full.double(), dim=(0, 2))
    size = torch.linalg.vector_norm(full.double(), dim=(0, 2))
    relative = error / size.clamp(min=1e-30)
    return float(relative.nan_to_num(torch.inf).max())


def _differences(cached: _Snapshot, full: _Snapshot) -> dict[str, float]:
    held = cached.by_place()
    return {place: _difference(held[place], x) for place, x in full.by_place().items()}


def _recompute(model: "PreTrainedModel", tokens: Tensor) -> _Snapshot:
    with for_inspection(model), torch.inference_mode():
        output = model(input_ids=tokens, use_cache=True)
    return _Snapshot.of(output)


def follow(
    model: "PreTrainedModel", input_ids: Tensor, max_new_tokens: int
) -> Iterator[GenerationStep]:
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
        inputs = Inputs((), {"input_ids": new_tokens, "past_key_values": cache, "use_cache": True})
        finder = Finder()
        tape = Tape(keep=(), max_bytes=0)
        output: CausalLMOutputWithPast = Hooked(model).run(inputs, tape, finder)
        cache = output.past_key_values
        cached = _Snapshot.of(output)
        full = _recompute(model, tokens)

        differences = _differences(cached, full)
        limit = fresh_limit(roundoff(model.dtype), len(full.keys))
        mismatches = (place for place, difference in differences.items() if difference > limit)
        new_tokens = cached.logits.argmax(dim=-1)
        yield GenerationStep(
            token=int(new_tokens),
            keys=cached.keys,
            values=cached.values,
            evaluation=evaluate_run(model, tape.nodes, finder.calls),
            difference=max(differences.values()),
            mismatch=next(mismatches, None),
        )
        tokens = torch.cat([tokens, new_tokens], dim=1)
