"""Faults for a module of a running engine. Each changes the rows that it hits by 2% or more."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

SMALL = 0.02
IN_GRAPHS = 0.05
_LAST_PROJECTIONS = ("down_proj", "o_proj", "out_proj", "dense")


class Inapplicable(Exception):
    """The module lacks what the fault would change."""


@dataclass(frozen=True)
class Site:
    module: nn.Module
    undo: contextlib.ExitStack
    is_decoding: Callable[[], bool]  # Whether every request in this step decodes.

    def inside(self, *names: str) -> Any:
        """The first of the module's descendants that has one of these names."""
        for path, module in self.module.named_modules():
            if path.rpartition(".")[2] in names:
                return module
        raise Inapplicable

    def set(self, owner: object, name: str, value: object) -> None:
        self.undo.enter_context(mock.patch.object(owner, name, value))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        sound = getattr(owner, name)
        self.set(owner, name, lambda *args, **kwargs: wrapper(sound, *args, **kwargs))

    def change_weight(self, weight: Tensor, new: Tensor) -> None:
        self.undo.callback(weight.data.copy_, weight.data.clone())
        weight.data.copy_(new)

    def change_matrix(self, layer: Any, change: Callable[[Tensor], Tensor]) -> None:
        """The host platform keeps a linear layer's weight only in oneDNN's layout."""
        if not hasattr(layer, "packed_weight"):
            self.change_weight(layer.weight, change(layer.weight))
            return
        new = change(layer.packed_weight.to_dense())
        self.set(layer, "packed_weight", torch.ops.mkldnn._reorder_linear_weight(new))

    def change_output(self, change: Callable[[Tensor], Tensor]) -> None:
        """`change` gets and returns `[rows, width]`, in float32."""

        def forward(sound: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = sound(*args, **kwargs)
            x = result[0] if isinstance(result, tuple) else result
            x = kwargs.get("output") if x is None else x
            if x is not None:
                x.copy_(change(x.float().reshape(-1, x.shape[-1])).view(x.shape))
            return result

        self.wrap(self.module, "forward", forward)


def _size(x: Tensor) -> Tensor:
    return x.square().mean(dim=1, keepdim=True).sqrt()


def _normal(x: Tensor) -> Tensor:
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(len(x))).to(x.device)


def too_large(site: Site) -> None:
    site.change_output(lambda x: x * (1 + SMALL))


def too_small(site: Site) -> None:
    site.change_output(lambda x: x * (1 - SMALL))


def undivided(site: Site) -> None:
    site.change_output(lambda x: x * 8)


def noisy(site: Site) -> None:
    site.change_output(lambda x: x + SMALL * _size(x) * _normal(x))


def offset(site: Site) -> None:
    site.change_output(lambda x: x + SMALL * _size(x))


def zeroed(site: Site) -> None:
    site.change_output(torch.zeros_like)


def in_decode_only(site: Site) -> None:
    site.change_output(lambda x: x * (1 + SMALL) if site.is_decoding() else x)


def one_row_in_fifty(site: Site) -> None:
    numbers = itertools.count()

    def change(x: Tensor) -> Tensor:
        gains = [1.1 if next(numbers) % 50 == 25 else 1.0 for _ in range(len(x))]
        return x * torch.tensor(gains, device=x.device)[:, None]

    site.change_output(change)


def stream_too_large(site: Site) -> None:
    """For a layer, which may hand on its last part's output and the residual as two tensors."""

    def forward(sound: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = sound(*args, **kwargs)
        if isinstance(result, Tensor):
            return result * (1 + SMALL)
        return tuple(None if x is None else x * (1 + SMALL) for x in result)

    site.wrap(site.module, "forward", forward)


def float8_inputs(site: Site) -> None:
    def forward(sound: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return sound(x.to(torch.float8_e4m3fn).to(x.dtype), *args, **kwargs)

    site.wrap(site.inside(*_LAST_PROJECTIONS), "forward", forward)


def norm_not_loaded(site: Site) -> None:
    weight = site.module.weight
    site.change_weight(weight, weight.mean().round().expand(weight.shape))


def projection_not_loaded(site: Site) -> None:
    site.change_matrix(site.inside(*_LAST_PROJECTIONS), lambda x: _normal(x).to(x) * x.std())


def weights_too_large(site: Site) -> None:
    """Enlarge the result through the last weights, which compiled code and graphs read too."""
    gain = 1 + IN_GRAPHS
    module = site.module
    last = (*_LAST_PROJECTIONS, "dense_4h_to_h", "c_proj")
    owners = [x for path, x in module.named_modules() if path.rpartition(".")[2] in last]
    weights = [x for name, x in module.named_parameters() if name.endswith("w2_weight")]
    weights += [x for owner in owners for x in owner.parameters()]
    one = float("Gemma" in type(module).__name__ and "Norm" in type(module).__name__)
    for weight in weights or module.parameters():
        site.change_weight(weight, (weight.float() + one) * gain - one)


def logits_too_large(site: Site) -> None:
    site.change_output(lambda x: x * (1 + IN_GRAPHS))


def gate_and_up_swapped(site: Site) -> None:
    site.change_matrix(site.inside("gate_up_proj"), lambda x: x.roll(len(x) // 2, 0))


def key_and_value_swapped(site: Site) -> None:
    projection = site.inside("qkv_proj")

    def swap(weight: Tensor) -> Tensor:
        query, key, value = weight.split(projection.output_partition_sizes)
        return torch.cat([query, value, key])

    site.change_matrix(projection, swap)


def _kernel(site: Site) -> Any:
    for module in site.module.modules():
        if hasattr(getattr(module, "impl", None), "scale"):
            return module.impl
    raise Inapplicable


def softmax_scale(site: Site) -> None:
    kernel = _kernel(site)
    site.set(kernel, "scale", 1.1 * kernel.scale)


def softmax_scale_in_decode(site: Site) -> None:
    kernel = _kernel(site)

    def forward(sound: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        factor = 1.1 if site.is_decoding() else 1.0
        with mock.patch.object(kernel, "scale", factor * kernel.scale):
            return sound(*args, **kwargs)

    site.wrap(site.module, "forward", forward)


def rope_in_decode(site: Site) -> None:
    """Each decoded token is rotated as if it stood one place earlier."""
    signature = inspect.signature(site.module.forward)
    name = next((x for x in ("positions", "position_ids") if x in signature.parameters), None)
    if name is None:
        raise Inapplicable

    def forward(sound: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if site.is_decoding():
            call.arguments[name] = (call.arguments[name] - 1).clamp(min=0)
        return sound(*call.args, **call.kwargs)

    site.wrap(site.module, "forward", forward)


def _change_choice(site: Site, change: Callable[[Tensor, Tensor], Tensor]) -> None:
    """`change` gets the router's logits and the weights of the chosen experts."""

    def choose(sound: Callable[..., Any], x: Tensor, logits: Tensor, *a: Any, **k: Any) -> Any:
        weights, experts = sound(x, logits, *a, **k)
        return change(logits, weights), experts

    site.wrap(site.inside("experts").router, "_compute_routing", choose)


def routed_scale_twice(site: Site) -> None:
    _change_choice(site, lambda logits, weights: 2.5 * weights)


def not_renormalised(site: Site) -> None:
    router = site.inside("experts").router
    if not router.renormalize:
        raise Inapplicable
    site.set(router, "renormalize", False)


def experts_swapped(site: Site) -> None:
    for name, weight in site.inside("experts").named_parameters():
        if name.endswith(("w13_weight", "w2_weight")):
            site.change_weight(weight, weight[[1, 0, *range(2, len(weight))]])


def stale_state(site: Site) -> None:
    from vllm.forward_context import get_forward_context

    def forward(sound: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        metadata = get_forward_context().attn_metadata
        prefix = site.module.prefix
        segments = [replace(x, is_first=False) for x in metadata[prefix].segments]
        with mock.patch.dict(metadata, {prefix: replace(metadata[prefix], segments=segments)}):
            return sound(*args, **kwargs)

    # The host's cache is so large that a slot is seldom used twice.
    states = site.module.kv_cache[1]
    states.copy_(0.1 * _normal(states[0]))
    site.wrap(site.module, "forward", forward)
