"""Puts a checkpoint's weights into transformers' model: in float32, by layer and by expert."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import SupportsInt

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vllm_toy.reference import layout
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.conversion import Conversions, unfit
from vllm_toy.reference.device import return_freed_memory
from vllm_toy.reference.noise import EXACT, mark_float32
from vllm_toy.reference.run import Expert, current_run, wait_for
from vllm_toy.reference.source import NoReference
from vllm_toy.reference.tables import Table, TableParameter, placeholder

_SECONDS_BETWEEN_TRIMS = 2.0  # After each, the activations need fresh pages.


@dataclass(frozen=True)
class ExpertStack:
    """Stands in for a module's `[experts, rows, columns]` weight. Indexing reads one expert.

    A matrix may be overwritten once another expert is read.
    """

    shape: torch.Size
    read: Callable[[int], Tensor]
    ndim = 3

    def __getitem__(self, expert: SupportsInt) -> Tensor:
        return self.read(int(expert))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "ExpertStack":
        """Return the stack of each expert's changed matrix."""
        return ExpertStack(self.shape, lambda expert: change(self.read(expert)))


class Weights:
    """Loads each layer's weights while it runs, so that a large model fits in little memory.

    Experts, the embedding and the output head are read as they are used. All else stays loaded.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        checkpoint: Checkpoint,
        layers: Collection[str],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._dtype = dtype
        self._device = device
        self._layers = set(layers)
        self._conversions = Conversions(model, checkpoint, dtype, device)
        self._keeps = False
        self._loaded: dict[str | None, list[Tensor]] = {}  # With the buffers that each has taken.
        self._experts: dict[Expert, dict[str, Tensor]] = {}  # Those that are held.
        self._expert_buffers: list[Tensor] = []
        # Fresh memory costs a page fault for every page, which is more than to fill it.
        self._spare: dict[torch.Size, list[Tensor]] = defaultdict(list)
        self._trimmed_at = time.monotonic()

        self._head = self._map_tables()
        self._placeholders = self._empty_model()
        self._stacks = self._map_experts()
        stacked = {name for names in self._stacks.values() for name in names}
        self._needed: dict[str | None, dict[str, Tensor]] = defaultdict(dict)  # For their shapes.
        for name, like in model.state_dict(keep_vars=True).items():
            if name not in stacked and not isinstance(like, TableParameter):
                self._needed[self._layer_of(name)][name] = like
        self._saturate_inputs()
        self._load(None)

    @property
    def columns(self) -> Tensor | None:
        """The only logits that the head computes, if set. The others are left at zero."""
        return self._head.columns

    @columns.setter
    def columns(self, columns: Tensor | None) -> None:
        self._head.columns = columns

    @property
    def taking_turns(self) -> Collection[str]:
        """The paths of the modules whose experts are read one at a time."""
        return self._stacks.keys()

    def keep_layers(self) -> None:
        """Keep each layer and each expert in memory once it has been read, from now on."""
        self._keeps = True

    def peak_bytes(self) -> int:
        """Return the most memory that weights take at once."""
        sizes: dict[str | None, list[int]] = defaultdict(list)
        for layer, tensors in self._needed.items():
            sizes[layer] += [4 * x.numel() for x in tensors.values()]
        for path, names in self._stacks.items():
            stacks = [self._placeholders[name] for name in names]
            stacks = stacks if self._keeps else [x[0] for x in stacks]
            sizes[self._layer_of(path)] += [4 * x.numel() for x in stacks]
        # A tensor is held once more while it is converted.
        passing = max(size for each in sizes.values() for size in each)
        outside = sum(sizes.pop(None, ()))
        layers = [sum(each) for each in sizes.values()]
        held = sum(layers) if self._keeps else max(layers)
        return outside + held + max(passing, self._head.peak_bytes())

    @contextlib.contextmanager
    def loaded(self, layer: str) -> Iterator[None]:
        """Hold the weights of the layer at this path for the length of the block."""
        if layer in self._loaded:
            yield
            return
        try:
            self._load(layer)
        except BaseException:
            self._unload(layer)
            raise
        try:
            yield
        finally:
            if not self._keeps:
                self._unload(layer)

    def release(self) -> None:
        """Give back the memory that waits for the next layer."""
        if not self._keeps:
            self._drop_expert()
            self._spare.clear()
            self._head.release()
            return_freed_memory(self._device)

    def _layer_of(self, name: str) -> str | None:
        while name and name not in self._layers:
            name = layout.parent_of(name)
        return name or None

    def _set(self, name: str, tensor: Tensor) -> None:
        path, _, leaf = name.rpartition(".")
        is_parameter = name in self._placeholders
        value = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
        setattr(self._model.get_submodule(path), leaf, value)

    def _widened(self, tensor: Tensor, dtype: torch.dtype, taken: list[Tensor]) -> Tensor:
        """Return `tensor` in `dtype`. A matrix goes into a buffer, which joins `taken`."""
        if tensor.dtype == dtype or dtype != torch.float32 or tensor.ndim < 2:
            return tensor.to(dtype)
        if self._spare[tensor.shape]:
            taken.append(self._spare[tensor.shape].pop())
        else:
            self._spare.clear()  # They are of another kind of layer, and would add to the peak.
            taken.append(torch.empty(tensor.shape, dtype=dtype, device=self._device))
        return taken[-1].copy_(tensor)

    def _give_back(self, buffers: list[Tensor]) -> None:
        for buffer in buffers:
            self._spare[buffer.shape].append(buffer)
        buffers.clear()

    def _load(self, layer: str | None) -> None:
        needed = self._needed[layer]
        taken = self._loaded[layer] = []
        lacking = set(needed)
        for first in needed:
            for name, tensor in self._conversions.read(first).items():
                if name in needed and tensor.shape == needed[name].shape:
                    # Persistent buffers stay in their modules, so their memory is never reused.
                    owner = taken if name in self._placeholders else []
                    self._set(name, self._widened(tensor, needed[name].dtype, owner))
                    lacking.discard(name)
        if lacking:
            raise unfit(min(lacking))
        mark_float32(self._model, needed)

    def _unload(self, layer: str) -> None:
        for name in self._needed[layer].keys() & self._placeholders.keys():
            self._set(name, self._placeholders[name])
        self._give_back(self._loaded.pop(layer))
        # The heap would grow with each layer, since small results pin its gaps.
        if time.monotonic() > self._trimmed_at + _SECONDS_BETWEEN_TRIMS:
            return_freed_memory(self._device)
            self._trimmed_at = time.monotonic()

    def _empty_model(self) -> dict[str, Tensor]:
        """Move the model's buffers to the device, and return its parameters' placeholders."""
        model = self._model
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, name, buffer if buffer.is_meta else buffer.to(self._device))
        placeholders = {}
        for name, weight in list(model.named_parameters(remove_duplicate=False)):
            if isinstance(weight, TableParameter):
                continue
            path, _, leaf = name.rpartition(".")
            placeholders[name] = placeholder(weight, self._device)
            empty = nn.Parameter(placeholders[name], requires_grad=False)
            setattr(model.get_submodule(path), leaf, empty)
        return placeholders

    def _saturate_inputs(self) -> None:
        for path, module in self._model.named_modules():
            is_linear = isinstance(module, nn.Linear)
            stored = self._conversions.stored_name(f"{path}.weight") if is_linear else None
            limit = None if stored is None else self._checkpoint.input_limit(stored)
            if limit is not None:
                module.register_forward_pre_hook(functools.partial(_saturated, limit))

    def _map_experts(self) -> dict[str, list[str]]:
        """Make experts read as they are indexed, and return their stacks' names by module."""
        stacks: dict[str, list[str]] = {}
        for path, module in self._model.named_modules():
            if not layout.indexes_experts(module) or self._layer_of(path) is None:
                continue
            for leaf, weight in module.named_parameters(recurse=False):
                name = f"{path}.{leaf}"
                if weight.ndim == 3 and self._conversions.can_read_by_expert(name, len(weight)):
                    stacks.setdefault(path, []).append(name)
                    read = functools.partial(self._matrix, path, name)
                    # It hides the parameter from `forward` alone.
                    vars(module)[leaf] = ExpertStack(weight.shape, read)
        return stacks

    def _matrix(self, path: str, name: str, number: int) -> Tensor:
        expert = Expert(number, path)
        if expert not in self._experts and not self._keeps:
            wait_for(expert)
        if expert not in self._experts:  # Of the runs that waited, the first reads it.
            with torch._C.DisableTorchFunction():
                self._read_expert(expert)
        return self._experts[expert][name]

    def _read_expert(self, expert: Expert) -> None:
        if not self._keeps:
            self._drop_expert()
        matrices = {}
        for name in self._stacks[expert.module]:
            stored = self._conversions.read_expert(name, expert.number, self._placeholders[name])
            matrices[name] = self._widened(stored, torch.float32, self._expert_buffers)
        self._experts[expert] = matrices

    def _drop_expert(self) -> None:
        self._experts.clear()
        self._give_back(self._expert_buffers)

    def _map_tables(self) -> Table:
        """Make the embeddings and the head read from the files, and return the head's table."""
        paths = {module: path for path, module in self._model.named_modules()}
        embedding = self._model.get_input_embeddings()
        head = self._model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or not isinstance(head, nn.Linear):
            raise NoReference("it is not a language model with one embedding and one output head")
        names = {module: f"{paths[module]}.weight" for module in (embedding, head)}
        tied = list(names.values()) if head.weight is embedding.weight else []
        embedding.weight = self._table(names[embedding], *tied).parameter()
        head_table = self._table(names[head], *tied)  # A stored head unties them.
        head.weight = head_table.parameter()
        # A family's own class of word table may serve twice, as for Gemma's inputs to each layer.
        for table, path in paths.items():
            name = f"{path}.weight"
            is_alike = isinstance(table, type(embedding)) and type(embedding) is not nn.Embedding
            if is_alike and table is not embedding and self._conversions.stored_name(name):
                table.weight = self._table(name).parameter()
        return head_table

    def _table(self, *names: str) -> Table:
        """Map the first of these weights that the checkpoint has."""
        stored = next(filter(None, map(self._conversions.stored_name, names)), None)
        if stored is None:
            raise unfit(names[0])
        return Table(self._checkpoint.get(stored), self._dtype, self._device)


def _saturated(limit: float, module: nn.Linear, args: tuple[Tensor, ...]) -> Tensor | None:
    """Clip a layer's input at its fixed float8 scale, in noisy runs: only some kernels do so."""
    is_disturbed = current_run().noise.roundings != EXACT
    return args[0].clamp(-limit, limit) if is_disturbed else None
