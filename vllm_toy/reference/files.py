"""A checkpoint's weights as transformers' model expects them, read one at a time."""

from torch import Tensor

from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.dequantised import Dequantised
from vllm_toy.reference.mistral import tensors as mistral
from vllm_toy.reference.stored import StoredTensors


class WeightFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        stored = StoredTensors(checkpoint.weight_paths())
        self._tensors = Dequantised(stored, checkpoint.quantisation)
        self._stored_names = {self._renamed(name): name for name in self._tensors.names}

    @property
    def names(self) -> list[str]:
        return list(self._stored_names)

    def read(self, name: str) -> Tensor:
        """In its stored dtype, or in float32 if it was quantised."""
        stored_name = self._stored_names[name]
        weight = self._tensors.read(stored_name)
        if self._checkpoint.is_mistral_format:
            return mistral.reordered(stored_name, weight, self._checkpoint.config)
        return weight

    def input_limit(self, name: str) -> float | None:
        return self._tensors.input_limit(self._stored_names[name])

    def _renamed(self, stored_name: str) -> str:
        if self._checkpoint.is_mistral_format:
            return mistral.renamed(stored_name, self._checkpoint.config)
        return stored_name
