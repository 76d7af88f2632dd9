"""The tap on a decoder's rotary layers, in eager mode. One such module serves many layers."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from vllm_toy.integration.copies import to_host
from vllm_toy.integration.rotary import Rotary
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.decoder.history import Progress
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.tap import Context

_Tensors = Sequence[Tensor | None]


class RotaryTap:
    """Gives each rotation to the attention layer that runs next.

    Its hooks are in place only just before a layer that is to be checked, so others pay nothing.
    """

    def __init__(self, taps: Sequence[DecoderTap], rotaries: Mapping[DecoderTap, Rotary]) -> None:
        self._taps = taps
        self._rotaries = rotaries
        self._next = dict(zip(taps, [*taps[1:], taps[0]], strict=True))
        self._upcoming = taps[0]
        self._hooks: list[RemovableHandle] = []

    def install(self, context: Context) -> None:
        self._on_inputs = context.guard(self._copy_inputs)
        self._on_outputs = context.guard(self._copy_outputs)
        on_call = context.guard(self._move_past)
        for tap in self._taps:
            tap.on_call = on_call
        for tap, rotary in self._rotaries.items():
            tap.rope = rotary.spec

    def begin_step(self) -> None:
        self._move_past(self._taps[-1])

    def _move_past(self, previous: DecoderTap) -> None:
        tap = self._next[previous]
        self._upcoming = tap
        while self._hooks:
            self._hooks.pop().remove()
        if tap.tasks and tap in self._rotaries and any(task.rows for task in tap.tasks.values()):
            module = self._rotaries[tap].module
            # The rotation may be in place, so its inputs are copied beforehand.
            self._hooks = [
                module.register_forward_pre_hook(self._on_inputs),
                module.register_forward_hook(self._on_outputs),
            ]

    def _copy_inputs(self, module: nn.Module, args: _Tensors) -> Account | None:
        return self._copy("before", args[1:3])

    def _copy_outputs(self, module: nn.Module, args: _Tensors, rotated: _Tensors) -> Account | None:
        return self._copy("after", rotated) if len(args) >= 3 else None

    def _copy(self, when: str, pair: _Tensors) -> Account | None:
        """`pair` is Q and K, each `[..., H, D]` or `[..., H * D]`."""
        if len(pair) != 2 or pair[0] is None or pair[1] is None:
            return None
        tap = self._upcoming
        query = pair[0].reshape(-1, tap.module.num_heads, tap.module.head_size)
        key = pair[1].reshape(-1, tap.module.num_kv_heads, tap.module.head_size)
        account = None
        for place in tap.located():
            task = place.task
            if task.rows is not None and task.progress is Progress.PLANNED:
                heads = tap.query_heads(task)
                task.tensors[f"query_{when}_rope"] = to_host(query[place.rows, heads])
                task.tensors[f"key_{when}_rope"] = to_host(key[place.rows, task.kv_heads])
                account = task.segment.phase
        return account
