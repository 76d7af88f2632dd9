"""Feeds single tokens, sampled by shadow mode or cut from a recording, to a replay."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.activations import EngineActivations, Held, Observed
from vllm_toy.oracle.modules.batch import Batch, Logprobs, Outputs, SampledLogits
from vllm_toy.oracle.modules.replay import Replay
from vllm_toy.oracle.modules.sample import Sample
from vllm_toy.reference.layout import AttentionTensor, Point, last_name
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.module_map import ModuleMap
from vllm_toy.reference.noise import Roundings
from vllm_toy.reference.source import NoReference

# Of a tensor's norm.
_FAR_OFF = 0.3
_CLOSE = 0.1


@dataclass(frozen=True)
class SampledTokens:
    """A sample, with all that is needed to replay it any number of times."""

    reference: ReferenceModel
    modules: ModuleMap  # Paired with the engine.
    sample: Sample
    columns: Tensor | None  # [n, k]: the logits that are compared, unless it has logprobs
    left_out: Collection[AttentionTensor] = ()
    unshared: frozenset[Point] = frozenset()  # The engine's tensor there means something else.

    def only(self, tokens: Tensor) -> "SampledTokens":
        tensors = {name: x[tokens] for name, x in self.sample.tensors.items()}
        sample = replace(self.sample, tensors=tensors)
        columns = None if self.columns is None else self.columns[tokens]
        return replace(self, sample=sample, columns=columns)

    def replay(
        self,
        noisy: Sequence[Roundings] = (),
        num_rerouted: int = 1,
        before: Callable[[Point, Tensor], None] | None = None,
    ) -> Replay:
        """Return a replay that has not run yet. The reference's head computes only `columns`."""
        self.reference.weights.columns = None if self.columns is None else self.columns.unique()
        activations = SampledActivations(self)
        return Replay(
            self.reference,
            self._batch(),
            activations,
            noisy,
            num_rerouted,
            self.unshared,
            before=before,
        )

    def _batch(self) -> Batch:
        """Put the tokens in one sequence, which does no harm: only attention would mix them."""
        tensors = self.sample.tensors
        token_ids = tensors[keys.TOKEN_IDS][None]
        inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
        if "position_ids" in inspect.signature(self.reference.model.forward).parameters:
            inputs["position_ids"] = tensors[keys.POSITIONS][None]
        return Batch(0, inputs, tensors[keys.IS_DECODE], self._outputs(), has_history=False)

    def _outputs(self) -> Outputs:
        tensors = self.sample.tensors
        if self.columns is not None:
            return SampledLogits(tensors.get(keys.LOGITS), self.columns)
        places = torch.arange(len(self.sample))
        return Logprobs(places, tensors[keys.LOGPROB_IDS], tensors[keys.LOGPROBS])


class SampledActivations(EngineActivations):
    """The activations of a live sample. Only the first rank is judged."""

    def __init__(self, tokens: SampledTokens) -> None:
        super().__init__(tokens.modules, tokens.reference.roundings.of_ops)
        self._sample = tokens.sample
        self._left_out = tokens.left_out
        self._all_rows = torch.ones(len(tokens.sample), dtype=torch.bool)
        self._depth = -1  # Of the layer that runs. In a looped model, every turn counts.

    def observed(self, point: Point, expected: Tensor) -> Observed | None:
        if point.module in self.modules.layers:
            if not point.is_output:
                self._depth = max(self._depth + 1, int(last_name(point.module)))
            return None
        path = self.modules.engine_paths.get(point.module)
        hidden = None if path is None else self._sample.of_module(path, point.side, point.turn)
        if path is None or hidden is None or hidden[0].shape != expected.shape:
            return None
        slot = path, f"{point.side}_residual", point.turn
        held = Held(hidden, None)
        if (residual := self._sample.of_module(*slot)) is not None:
            held = Held(hidden, residual, self._sample.dtype_of(*slot))
        first, *_ = held.read(self._reading(point, held, expected))
        return Observed({0: first}, self._all_rows)

    def _read_for_agreement(self, point: Point, path: str, slot: str) -> Sequence[Tensor] | None:
        return self._sample.of_module(path, slot, point.turn)

    def in_place_of(self, point: Point, unknown: Tensor) -> Tensor:
        """Where no tap sees the next norm, go on from the device's result of this part."""
        if self.modules.layer_of(point.module) not in self.modules.with_fused_norms:
            return unknown
        observed = self.observed(point, unknown)
        return unknown if observed is None else observed.first

    def of_kernel(
        self, operands: Mapping[AttentionTensor, Tensor]
    ) -> Mapping[AttentionTensor, Tensor] | None:
        sample = self._sample
        attended = sample.of_kernel(self._depth, AttentionTensor.ATTENDED)
        shape = (
            *operands[AttentionTensor.QUERY].shape[:2],
            operands[AttentionTensor.VALUE].shape[2],
        )
        if attended is None or attended.shape != shape or not self.modules.has_same_layers:
            return None
        held = {}
        for operand, expected in operands.items():
            got = sample.of_kernel(self._depth, operand)
            if got is not None and got.shape == expected.shape and operand not in self._left_out:
                is_query = operand == AttentionTensor.QUERY
                held[operand] = got * sample.scales[self._depth] if is_query else got
        return held | _reordered(held, operands) | {AttentionTensor.ATTENDED: attended}

    def judged_outputs(self, positions: Tensor) -> Tensor:
        sample = self._sample
        if not sample.called and max(sample.scales, default=-1) > self._depth:
            raise NoReference("the engine's layers do not line up with transformers'")
        return sample.tensors.get(keys.HAS_LOGITS, self._all_rows)


def _reordered(
    held: Mapping[AttentionTensor, Tensor], expected: Mapping[AttentionTensor, Tensor]
) -> dict[AttentionTensor, Tensor]:
    """Undo vLLM's sorting of some families' RoPE pairs into halves, which changes no logit."""
    rotated = {
        operand: held[operand]
        for operand in (AttentionTensor.QUERY, AttentionTensor.KEY)
        if operand in held
    }
    if not rotated or any(
        _distance(x, expected[operand]) < _FAR_OFF for operand, x in rotated.items()
    ):
        return {}
    paired = {
        operand: torch.stack(x.chunk(2, -1), -1).flatten(-2) for operand, x in rotated.items()
    }
    fits = all(_distance(x, expected[operand]) < _CLOSE for operand, x in paired.items())
    return paired if fits else {}


def _distance(got: Tensor, expected: Tensor) -> float:
    return float(torch.dist(got, expected) / expected.norm())
