"""Runs a model onto a tape by watching its ops, with hooks that say which module runs them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from vllm_toy.workbench.finder import Finder
from vllm_toy.workbench.formula import AtenCall
from vllm_toy.workbench.inspection import Inputs, for_inspection
from vllm_toy.workbench.signals import tensors_in
from vllm_toy.workbench.graph import Node, Tape, op_name


class _Watcher(TorchDispatchMode):
    """In inference mode it sees whole ops, such as `linear`, as an exported graph has them."""

    def __init__(self, model: nn.Module, inputs: Inputs, tape: Tape, finder: Finder) -> None:
        super().__init__()
        self.module_stack = [""]
        self._tape = tape
        self._finder = finder
        state = (*model.named_parameters(), *model.named_buffers())
        self._state_paths = {id(x): path for path, x in state}
        self._uses: Counter[str] = Counter()
        self._makers = WeakIdKeyDictionary()
        numbered = {f"input_{index}": value for index, value in enumerate(inputs.args)}
        for name, value in (numbered | inputs.kwargs).items():
            if isinstance(value, Tensor):
                self._makers[value] = tape.source(name, "input", value)

    def _unique_name(self, op: str) -> str:
        earlier = self._uses[op]
        self._uses[op] += 1
        return f"{op}_{earlier}" if earlier else op

    def _maker(self, x: Tensor) -> Node:
        """A tensor that no op made is a parameter, a buffer or a constant."""
        if x not in self._makers:
            path = self._state_paths.get(id(x), "")
            name = path.replace(".", "_") or self._unique_name("constant")
            op = "parameter" if path and isinstance(x, nn.Parameter) else "buffer"
            self._makers[x] = self._tape.source(name, op, x, path)
        return self._makers[x]

    def __torch_dispatch__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        arguments = {id(x): x for x in tensors_in((args, kwargs))}
        inputs = {self._maker(x): x for x in arguments.values()}
        result = function(*args, **kwargs)
        op = op_name(function)
        node = self._tape.add(self._unique_name(op), op, self.module_stack[-1], inputs, result)
        if isinstance(result, Tensor):
            self._finder.observe(AtenCall(node, args, kwargs, result, self._maker))
        for x in tensors_in(result):
            if not isinstance(x, nn.Parameter):  # `to` may return its input.
                self._makers[x] = node
        return result


@contextlib.contextmanager
def _tracking_modules(model: nn.Module, stack: list[str]) -> Iterator[None]:
    """Keep the path of the running module on top of `stack`."""

    def entering(path: str) -> Callable[..., None]:
        return lambda *_: stack.append(path)

    def leave(*_: object) -> None:
        stack.pop()

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(entering(path)))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


class Hooked:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def run(self, inputs: Inputs, tape: Tape, finder: Finder) -> object:
        watcher = _Watcher(self._model, inputs, tape, finder)
        with (
            _tracking_modules(self._model, watcher.module_stack),
            for_inspection(self._model),
            torch.inference_mode(),
            watcher,
        ):
            return self._model(*inputs.args, **inputs.kwargs)
