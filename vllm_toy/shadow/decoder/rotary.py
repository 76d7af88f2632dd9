"""The tap on a decoder's rotary layers, in eager mode. One such module serves many layers."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from vllm_toy.integration.copies import to_host
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.decoder.history import Progress
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.tap import Context

# Other subclasses scale, offset or split their positions.
_PLAIN = ("RotaryEmbedding", "HPURotaryEmbedding")
_OWN_FREQUENCIES = ("Llama3RotaryEmbedding", "HPULlama3RotaryEmbedding")


def rotary_beside(parent: nn.Module, head_size: int) -> Any:
    """The rotary layer among an attention layer's siblings, if it is one that we can check."""
    found: list[Any] = [
        m for m in parent.children() if type(m).__name__ in _PLAIN + _OWN_FREQUENCIES
    ]
    return found[0] if len(found) == 1 and found[0].head_size == head_size else None


def _spec(rotary: Any) -> dict[str, Any]:
    spec = {"interleaved": not rotary.is_neox_style}
    if type(rotary).__name__ in _OWN_FREQUENCIES:
        return spec | {"inv_freq": rotary._compute_inv_freq(rotary.base).tolist()}
    return spec | {"theta": float(rotary.base), "rotary_dim": rotary.rotary_dim}


class RotaryTap:
    """Gives each rotation to the attention layer that runs next.

    Its hooks are in place only just before a layer that is to be checked, so others pay nothing.
    """

    def __init__(
        self, taps: Sequence[DecoderTap], rotaries: Mapping[DecoderTap, Any], context: Context
    ) -> None:
        self._rotaries, self._first = rotaries, taps[0]
        self._after = dict(zip(taps, [*taps[1:], taps[0]], strict=True))
        self._upcoming, self._hooks = taps[0], list[RemovableHandle]()
        self._on_inputs, self._on_outputs = (
            context.guard(self._copy_inputs),
            context.guard(self._copy_outputs),
        )
        for tap in taps:
            tap.on_call = lambda tap: self._expect(self._after[tap])
            tap.rope = _spec(rotaries[tap]) if tap in rotaries else None

    def begin_step(self) -> None:
        self._expect(self._first)

    def _expect(self, tap: DecoderTap) -> None:
        self._upcoming = tap
        while self._hooks:
            self._hooks.pop().remove()
        if tap.tasks and tap in self._rotaries and any(task.rows for task in tap.tasks.values()):
            rotary = self._rotaries[tap]
            # The rotation may be in place, so its inputs are copied beforehand.
            self._hooks = [
                rotary.register_forward_pre_hook(self._on_inputs),
                rotary.register_forward_hook(self._on_outputs),
            ]

    def _copy_inputs(self, rotary: Any, args: tuple[Any, ...]) -> Account | None:
        return self._copy("before", args[1:3])

    def _copy_outputs(self, rotary: Any, args: tuple[Any, ...], rotated: Any) -> Account | None:
        return self._copy("after", rotated if len(args) >= 3 else ())

    def _copy(self, when: str, pair: Sequence[Any]) -> Account | None:
        tap, account = self._upcoming, None
        if len(pair) != 2 or pair[1] is None:
            return None
        module = tap.module
        query = pair[0].reshape(-1, module.num_heads, module.head_size)
        key = pair[1].reshape(-1, module.num_kv_heads, module.head_size)
        for place in tap.located():
            task = place.task
            if task.rows is not None and task.progress is Progress.PLANNED:
                rows, account = place.rows, task.segment.phase
                task.tensors[f"query_{when}_rope"] = to_host(query[rows, tap.query_heads(task)])
                task.tensors[f"key_{when}_rope"] = to_host(key[rows, task.kv_heads])
        return account
