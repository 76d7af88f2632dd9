"""Makes the tensors of transformers' model from a checkpoint's, whole or one expert at a time.

transformers' own rules rename, merge and split them. They are applied here to one tensor at a
time, because its loader takes whole stacks of experts and walks the whole model in each call.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from vllm_toy.errors import is_out_of_memory
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.source import NoReference


def as_in_engine(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a matrix to the engine's dtype. An engine may keep a vector in float32."""
    is_matrix = stored.is_floating_point() and stored.squeeze().ndim > 1
    return stored.to(dtype) if is_matrix and dtype != torch.float32 else stored


def unfit(name: str) -> NoReference:
    return NoReference(f"the checkpoint has no weights that fit {name}")


@dataclass
class _Recipe:
    converter: loading.WeightConverter | None  # None if the tensor is only renamed.
    # The checkpoint's names, in natural order, by the converter's pattern that they match.
    stored: dict[str | None, list[str]] = field(default_factory=dict)

    @property
    def stacks_experts(self) -> bool:
        """Whether the checkpoint stores each expert apart."""
        if self.converter is None:
            return False
        first = self.converter.operations[0]
        return type(first) is loading.MergeModulelist and first.dim == 0


def _keeps_experts_apart(operation: loading.ConversionOps) -> bool:
    if type(operation) is loading.Transpose:
        return min(operation.dim0, operation.dim1) > 0
    return type(operation) in (loading.Concatenate, loading.Interleave) and operation.dim > 0


class Conversions:
    """Reads a model's tensors onto a device, with the values that an engine in `dtype` holds.

    They are not widened, so they reach the device in no more bytes than they are stored in.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._dtype = dtype
        self._device = device
        self._recipes: dict[str, _Recipe] = {}  # By the first of the tensors that each makes.
        rules = get_model_conversion_mapping(model)
        renamings = [x for x in rules if isinstance(x, loading.WeightRenaming)]
        converters = [x for x in rules if isinstance(x, loading.WeightConverter)]
        by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
        prefix = model.base_model_prefix
        wanted = model.state_dict()
        for stored in sorted(checkpoint.weight_names(), key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(stored, renamings, converters, prefix, wanted)
            if name not in wanted:
                name, pattern = loading.rename_source_key(stored, [], [], prefix, wanted)
            recipe = self._recipes.setdefault(name, _Recipe(by_pattern.get(pattern)))
            recipe.stored.setdefault(pattern, []).append(stored)

    def stored_name(self, name: str) -> str | None:
        """Return the first of the checkpoint's tensors that this one is made from."""
        recipe = self._recipes.get(name)
        return None if recipe is None else next(iter(recipe.stored.values()))[0]

    def read(self, name: str) -> Mapping[str, Tensor]:
        """Return this tensor and those that are split off with it, or nothing if it is one such."""
        if name not in self._recipes:
            return {}
        stored = {
            pattern: [self._checkpoint.get(x, self._device) for x in names]
            for pattern, names in self._recipes[name].stored.items()
        }
        return self._converted(name, stored, self._model)

    def can_read_by_expert(self, name: str, num_experts: int) -> bool:
        """Whether one expert of this `[experts, ...]` can be made without the others."""
        recipe = self._recipes.get(name)
        if recipe is None:
            return False
        count = num_experts if recipe.stacks_experts else 1
        if any(len(names) != count for names in recipe.stored.values()):
            return False
        if recipe.converter is None:
            return True
        operations = recipe.converter.operations[1 if recipe.stacks_experts else 0 :]
        is_split = len(recipe.converter.target_patterns) > 1
        return not is_split and all(map(_keeps_experts_apart, operations))

    def read_expert(self, name: str, expert: int, like: Tensor) -> Tensor:
        """Return one expert's matrix of a stack that has the shape of `like`."""
        recipe = self._recipes[name]

        def own(names: list[str]) -> Tensor:
            if recipe.stacks_experts:
                return self._checkpoint.get(names[expert], self._device)
            stack = self._checkpoint.get(names[0])  # Mapped, and not yet read.
            if stack.shape[:1] != like.shape[:1]:
                raise unfit(name)
            return stack[expert : expert + 1].to(self._device)

        # Some rules transpose only if the shape is not the parameter's.
        of_one_expert = SimpleNamespace(get_parameter=lambda name: like[:1])
        stored = {pattern: [own(names)] for pattern, names in recipe.stored.items()}
        weight = self._converted(name, stored, of_one_expert).get(name)
        if weight is None or weight.shape != (1, *like.shape[1:]):
            raise unfit(name)
        return weight[0]

    def _converted(
        self, name: str, stored: Mapping[str | None, list[Tensor]], model: object
    ) -> dict[str, Tensor]:
        rounded = {key: [as_in_engine(x, self._dtype) for x in xs] for key, xs in stored.items()}
        converter = self._recipes[name].converter
        if converter is None:
            return {name: rounded[None][0]}
        converter.collected_tensors.update(rounded)  # `convert` takes them out again.
        try:
            made = converter.convert(name, model=model, config=self._model.config)
        except Exception as error:  # Each operation has its own errors for shapes that do not fit.
            if is_out_of_memory(error):
                raise
            raise unfit(name) from None
        return {target: x[0] if isinstance(x, list) else x for target, x in made.items()}
