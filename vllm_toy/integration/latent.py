"""vLLM's multi-head latent attention (MLA), presented as a layer with one KV head for each head.

Its "K" is the latent and its "V" the rotary key, each `[tokens, 1, D]`, whatever heads are asked
for. The checker expands them with the model's own up-projection.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.caches.base import KV
from vllm_toy.integration.capture.base import CallListener, Capture
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.rotary import RopeListener, RotarySite

# Places among the arguments of the layer's `forward_impl`.
_QUERY, _LATENT, _ROTARY_KEY, _STORAGE, _METADATA = range(5)


class LatentView:
    """An `MLAAttention`, as a `LatentLayer`."""

    sliding_window: int | None = None

    def __init__(self, module: Any) -> None:
        self.module = module
        self.layer_name: str = module.layer_name
        self.num_heads: int = module.num_heads
        self.num_kv_heads: int = module.num_heads
        self.rank: int = module.kv_lora_rank
        self.rotary_size: int = module.qk_rope_head_dim
        self.head_size = self.rank + self.rotary_size
        self.head_size_v: int = module.v_head_dim
        self.kv_cache_dtype: str = module.kv_cache_dtype
        self.attn_backend = module.attn_backend
        self.impl = module.impl
        self._q_scale: Tensor = module._q_scale
        self._k_scale: Tensor = module._k_scale
        self._v_scale: Tensor = module._k_scale  # One scale serves the whole entry.

    def copy_up_projection(self, heads: slice) -> Tensor:
        """`[heads, K's unrotated channels and then V's, rank]`, on the host.

        These are the model's weights. The copies that the back end has absorbed are under test.
        """
        weight = self.module.kv_b_proj.weight
        return to_host(weight.unflatten(0, (self.num_heads, -1))[heads])


class _KeyByToken(NamedTuple):
    """A `RopeListener` that passes the key on as `[tokens, 1, R]`, however the runner batches it."""

    watcher: RopeListener

    def before_rope(self, pair: Sequence[Tensor | None]) -> None:
        self.watcher.before_rope(_with_flat_key(pair))

    def after_rope(self, pair: Sequence[Tensor | None]) -> None:
        self.watcher.after_rope(_with_flat_key(pair))


def _with_flat_key(pair: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    key = pair[1] if len(pair) == 2 else None
    return pair if key is None else (pair[0], key.reshape(-1, 1, key.shape[-1]))


class SharedKeySite(RotarySite):
    """The rotation of MLA's rotary channels, where one key stands for every head's."""

    def __init__(self, site: RotarySite) -> None:
        self._site = site

    def watched(self, watcher: RopeListener) -> AbstractContextManager[None]:
        return self._site.watched(_KeyByToken(watcher))

    def by_head(self, x: Tensor, num_heads: int) -> Tensor:
        return self._site.by_head(x, x.shape[-2]).expand(-1, num_heads, -1)


class _LatentCall:
    """It is made outside the guard, so it looks at its arguments only when asked."""

    has_keys = True
    has_float8_query = False
    output: Tensor

    def __init__(self, layer: LatentView, args: tuple[Any, ...]) -> None:
        self._layer = layer
        self._args = args

    @property
    def num_tokens(self) -> int:
        return self._args[_LATENT].numel() // self._layer.rank

    @property
    def storage(self) -> Any:
        return self._args[_STORAGE]

    @property
    def metadata(self) -> Any:
        return self._args[_METADATA]

    def holds(self, tokens: slice) -> bool:
        return tokens.stop <= self.num_tokens

    def _copy(self, x: Tensor, num_heads: int, tokens: slice, heads: slice) -> Tensor:
        return to_host(x.reshape(self.num_tokens, num_heads, -1)[tokens, heads])

    def copy_query(self, tokens: slice, heads: slice) -> Tensor:
        return self._copy(self._args[_QUERY], self._layer.num_heads, tokens, heads)

    def copy_new_kv(self, tokens: slice, kv_heads: slice) -> KV:
        latent = self._copy(self._args[_LATENT], 1, tokens, slice(None))
        return KV(latent, self._copy(self._args[_ROTARY_KEY], 1, tokens, slice(None)))

    def copy_output(self, tokens: slice, heads: slice) -> Tensor:
        return self._copy(self.output, self._layer.num_heads, tokens, heads)


class LatentCapture(Capture):
    """Around all that follows the rotation: the absorbed weights, both kernels and their merge."""

    _layer: LatentView

    def __init__(self, layer: LatentView, dtype: torch.dtype) -> None:
        super().__init__(layer, dtype)
        self._listeners: list[CallListener] = []

    @classmethod
    def fits(cls, vllm_config: Any) -> bool:
        return vllm_config.model_config.use_mla  # The plugin turns off graphs that would skip it.

    def install(self, listener: CallListener) -> None:
        self._listeners.append(listener)

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            interested = [each for each in self._listeners if each.wants_call()]
            # A fused kernel that prepares the query leaves the other arguments unfinished.
            if not interested or kwargs.get("mqa_q_prepared") is not None:
                return original(*args, **kwargs)
            call = _LatentCall(self._layer, args)
            for each in interested:
                each.on_inputs(call)
            result = original(*args, **kwargs)
            call.output = kwargs.get("output", result)
            for each in interested:
                each.on_output(call)
            return result

        wrap(self._layer.module, "forward_impl", forward, "q", "k_c_normed", "k_pe", "kv_cache")
