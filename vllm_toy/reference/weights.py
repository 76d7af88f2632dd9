"""Puts a checkpoint's weights into transformers' model, in float32 and one layer at a time."""

import contextlib
import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import logging

from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.layout import parent_of
from vllm_toy.reference.noise import EXACT, mark_float32
from vllm_toy.reference.run import current_run
from vllm_toy.reference.source import NoReference

_HEAD_ELEMENTS = 2**20  # Of the output head, in float32 at a time.
_TABLE_ELEMENTS = 2**22  # Of a table's rows that stay in memory.


class Weights:
    """Loads each layer's weights while it runs, so that a large model fits in little memory.

    The embedding and the output head are read from their files as needed. All else stays loaded.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        checkpoint: Checkpoint,
        layers: Collection[str],
        dtype: torch.dtype,
    ) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._dtype = dtype
        self._conversions = get_model_conversion_mapping(model)
        self._layers = set(layers)
        self._kept: set[str] | None = None
        self.columns: Tensor | None = None  # If set, the other logits are left at zero.
        self._stored_as = self._find_stored_names()

        tables = self._map_tables()
        self._needed: dict[str | None, list[str]] = defaultdict(list)
        for name in model.state_dict():
            if name not in tables:
                self._needed[self._layer_of(name)].append(name)
        self._saturate_inputs()
        self._load(None)
        for layer in layers:
            self._unload(layer)

    def keep_layers(self) -> None:
        """Keep each layer in memory once it has been read, from now on."""
        self._kept = set()

    def peak_bytes(self) -> int:
        """Return the most memory that weights take at once."""
        shapes = self._model.state_dict()
        sizes = {
            layer: 4 * sum(shapes[name].numel() for name in names)
            for layer, names in self._needed.items()
        }
        return sizes.pop(None, 0) + max(sizes.values()) + 4 * _HEAD_ELEMENTS

    @contextlib.contextmanager
    def loaded(self, layer: str) -> Iterator[None]:
        """Hold the weights of the layer at this path for the length of the block."""
        if self._kept is not None:
            if layer not in self._kept:
                self._load(layer)
                self._kept.add(layer)
            yield
            return
        try:
            self._load(layer)
            yield
        finally:
            self._unload(layer)
            _return_freed_memory()

    def _layer_of(self, name: str) -> str | None:
        while name and name not in self._layers:
            name = parent_of(name)
        return name or None

    def _find_stored_names(self) -> dict[str, list[str]]:
        """For each of the model's tensors, the names of the checkpoint's that it is made from."""
        renamings = [x for x in self._conversions if isinstance(x, loading.WeightRenaming)]
        converters = [x for x in self._conversions if isinstance(x, loading.WeightConverter)]
        prefix = self._model.base_model_prefix
        wanted = self._model.state_dict()
        stored_as = defaultdict(list)
        for stored in self._checkpoint.weight_names():
            name, _ = loading.rename_source_key(stored, renamings, converters, prefix, wanted)
            if name not in wanted:
                name, _ = loading.rename_source_key(stored, [], [], prefix, wanted)
            stored_as[name].append(stored)
        return stored_as

    def _saturate_inputs(self) -> None:
        for path, module in self._model.named_modules():
            stored = self._stored_as[f"{path}.weight"] if isinstance(module, nn.Linear) else []
            limit = self._checkpoint.input_limit(stored[0]) if stored else None
            if limit is not None:
                module.register_forward_pre_hook(functools.partial(_saturated, limit))

    def _rounded_as_in_engine(self, stored: Tensor) -> Tensor:
        """Round a matrix to the engine's dtype. An engine may keep a vector in float32."""
        is_matrix = stored.is_floating_point() and stored.squeeze().ndim > 1
        return stored.to(self._dtype) if is_matrix else stored

    def _load(self, layer: str | None) -> None:
        names = self._needed[layer]
        stored = [stored for name in names for stored in self._stored_as[name]]
        tensors = {name: self._rounded_as_in_engine(self._checkpoint.get(name)) for name in stored}
        config = LoadStateDictConfig(dtype=torch.float32, weight_mapping=self._conversions)
        with _no_progress_bar():
            info, _ = loading.convert_and_load_state_dict_in_model(self._model, tensors, config)
        lacking = sorted(info.missing_keys.intersection(names))
        if lacking:
            raise NoReference(f"the checkpoint has no weights that fit {lacking[0]}")
        mark_float32(self._model, names)

    def _unload(self, layer: str) -> None:
        for module in self._model.get_submodule(layer).modules():
            for name, weight in module.named_parameters(recurse=False):
                setattr(module, name, _placeholder(weight))

    def _map_tables(self) -> set[str]:
        """Make the embeddings and the head read from the files, and return their weights' names."""
        model = self._model
        paths = {module: path for path, module in model.named_modules()}
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or not isinstance(head, nn.Linear):
            raise NoReference("it is not a language model with one embedding and one output head")
        embedding_name = f"{paths[embedding]}.weight"
        head_name = f"{paths[head]}.weight"
        if head.weight is embedding.weight:
            embedding_table = self._table(embedding_name, head_name)
            head_table = self._table(head_name, embedding_name)  # A stored head unties them.
        else:
            embedding_table = self._table(embedding_name)
            head_table = self._table(head_name)
        self._fill_on_demand(embedding, embedding_table)
        self._multiply_in_slices(head, head_table)
        names = {embedding_name, head_name}
        # A family's own class of word table may serve twice, as for Gemma's inputs to each layer.
        for table, path in paths.items():
            name = f"{path}.weight"
            is_alike = isinstance(table, type(embedding)) and type(embedding) is not nn.Embedding
            if is_alike and table is not embedding and self._stored_as[name]:
                self._fill_on_demand(cast(nn.Embedding, table), self._table(name))
                names.add(name)
        return names

    def _table(self, *names: str) -> Tensor:
        """Read the first of these weights that the checkpoint has, `[vocabulary, hidden]`."""
        for name in names:
            if self._stored_as[name]:
                return self._checkpoint.get(self._stored_as[name][0])
        raise NoReference(f"the checkpoint has no weights that fit {names[0]}")

    def _fill_on_demand(self, embedding: nn.Embedding, table: Tensor) -> None:
        # Rows that are never written take no memory.
        embedding.weight = nn.Parameter(torch.empty(table.shape), requires_grad=False)
        filled: set[int] = set()

        def fill(module: nn.Embedding, args: tuple[Tensor, ...]) -> None:
            ids = args[0].unique()
            wanted = set(ids.tolist())
            if not wanted <= filled and len(filled | wanted) * table.shape[1] > _TABLE_ELEMENTS:
                module.weight.data = torch.empty(table.shape)
                filled.clear()
                _return_freed_memory()
            filled.update(wanted)
            module.weight[ids] = table[ids].to(self._dtype).float()

        embedding.register_forward_pre_hook(fill)

    def _multiply_in_slices(self, head: nn.Linear, table: Tensor) -> None:
        def multiply(input: Tensor, rows: Tensor) -> Tensor:
            slices = rows.split(max(1, _HEAD_ELEMENTS // table.shape[1]))
            return torch.cat([F.linear(input, x.to(self._dtype).float()) for x in slices], dim=-1)

        def linear(input: Tensor, bias: Tensor | None) -> Tensor:
            if self.columns is None:
                logits = multiply(input, table)
            else:
                logits = input.new_zeros(*input.shape[:-1], len(table))
                logits[..., self.columns] = multiply(input, table[self.columns])
            return logits if bias is None else logits + bias

        own_forward = head.forward

        def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
            with _ReplaceLinear(head.weight, linear):
                return own_forward(*args, **kwargs)

        head.weight = _placeholder(table)
        head.forward = forward  # type: ignore[method-assign]


class _ReplaceLinear(TorchFunctionMode):
    """Replaces only the product with one weight, so that whatever else a head does still runs."""

    def __init__(self, weight: Tensor, linear: Callable[[Tensor, Tensor | None], Tensor]) -> None:
        super().__init__()
        self._address = weight.data_ptr()
        self._linear = linear

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is F.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | dict(kwargs)
            if named["weight"].data_ptr() == self._address:
                return self._linear(named["input"], named.get("bias"))
        return func(*args, **kwargs)


def _return_freed_memory() -> None:
    """Trim glibc's heap. It would grow with each layer, since small results pin its gaps."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _saturated(limit: float, module: nn.Linear, args: tuple[Tensor, ...]) -> Tensor | None:
    """Clip a layer's input at its fixed float8 scale, in noisy runs: only some kernels do so."""
    is_disturbed = current_run().noise.roundings != EXACT
    return args[0].clamp(-limit, limit) if is_disturbed else None


def _placeholder(weight: Tensor) -> nn.Parameter:
    """A parameter of the same shape that takes no memory. It is NaN, so that a use shows."""
    return nn.Parameter(torch.tensor(torch.nan).expand(weight.shape), requires_grad=False)


@contextlib.contextmanager
def _no_progress_bar() -> Iterator[None]:
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
