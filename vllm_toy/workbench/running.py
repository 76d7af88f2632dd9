"""The two ways of running a model onto a tape: its exported graph, or hooks."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from vllm_toy.errors import InputError, UnsupportedError
from vllm_toy.workbench.finder import Finder
from vllm_toy.workbench.tape import Node, Tape


@contextlib.contextmanager
def for_inspection(model: nn.Module) -> Iterator[None]:
    """No dropout and no KV cache, until the block ends."""
    modes = {module: module.training for module in model.modules()}
    configs = (getattr(module, "config", None) for module in modes)
    caching = list(
        {id(config): config for config in configs if getattr(config, "use_cache", False)}.values()
    )
    model.eval()
    for config in caching:
        config.use_cache = False  # type: ignore[union-attr]
    try:
        yield
    finally:
        for config in caching:
            config.use_cache = True  # type: ignore[union-attr]
        for module, training in modes.items():
            module.training = training


def _op_name(target: Any) -> str:
    return getattr(target, "__name__", str(target)).partition(".")[0]


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:400]}"


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, tape: Tape, finder: Finder) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._tape, self._finder = tape, finder
        self._nodes: dict[fx.Node, Node] = {}

    def run_node(self, node: fx.Node) -> Any:
        if node.target is torch.ops.aten._assert_scalar.default:
            (holds, message), _ = self.fetch_args_kwargs_from_env(node)
            if not holds:
                raise AssertionError(message)  # As the graph's other guards do.
        result = super().run_node(node)
        if node.op == "placeholder":
            self._nodes[node] = self._tape.source(node.name, "input", result)
        elif node.op == "get_attr" and isinstance(result, Tensor):
            op = "parameter" if isinstance(result, nn.Parameter) else "buffer"
            self._nodes[node] = self._tape.source(node.name, op, result, str(node.target))
        elif node.op == "call_function" and result is not None:
            inputs = {
                self._nodes[parent]: self.env[parent]
                for parent in node.all_input_nodes
                if parent in self._nodes
            }
            path, _ = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
            self._nodes[node] = made = self._tape.add(
                node.name, _op_name(node.target), path, inputs, result
            )
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            self._finder.observe(
                made,
                args,
                kwargs,
                result,
                lambda x: next(p for p, value in inputs.items() if value is x),
            )
        return result


class Exported:
    def __init__(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
    ) -> None:
        try:
            with for_inspection(model), torch.no_grad():
                # Guards wait for the run, since torch 2.11 cannot prove that min(L, 2 * L) == L.
                program = torch.export.export(
                    model,
                    args,
                    kwargs,
                    dynamic_shapes=dynamic_shapes,
                    prefer_deferred_runtime_asserts_over_guards=True,
                )
        except Exception as error:  # Export raises whatever the model's code does.
            raise UnsupportedError(
                f"torch.export cannot trace {type(model).__name__} ({_first_line(error)}). "
                "ToyModel(..., mode='hooks') gives the same findings without a graph."
            ) from error
        self._graph, self._output_spec = program.module(), program.call_spec.out_spec
        self._signature = (len(args), list(kwargs))

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], tape: Tape, finder: Finder
    ) -> Any:
        count, names = self._signature
        if (len(args), sorted(kwargs)) != (count, sorted(names)):
            raise InputError(
                f"the graph takes the same inputs as the example: {', '.join(names) or count}"
            )
        leaves = tree_leaves((args, [kwargs[name] for name in names]))
        try:
            with torch.no_grad():
                outputs = _Interpreter(self._graph, tape, finder).run(
                    *leaves, enable_io_processing=False
                )
        except AssertionError as error:  # From the graph's guards.
            raise InputError(
                f"these inputs do not fit the graph's dynamic_shapes ({error})"
            ) from None
        return tree_unflatten(outputs, self._output_spec)


class _Watcher(TorchDispatchMode):
    """In inference mode it sees whole ops, such as `linear`, as an exported graph has them."""

    def __init__(
        self, model: nn.Module, inputs: dict[str, Any], tape: Tape, finder: Finder
    ) -> None:
        super().__init__()
        self.paths = [""]
        self._tape, self._finder = tape, finder
        self._state = {
            id(x): path for path, x in (*model.named_parameters(), *model.named_buffers())
        }
        self._counts: Counter[str] = Counter()
        self._makers = WeakIdKeyDictionary()
        for name, x in inputs.items():
            if isinstance(x, Tensor):
                self._makers[x] = tape.source(name, "input", x)

    def _name(self, op: str) -> str:
        self._counts[op] += 1
        return op if self._counts[op] == 1 else f"{op}_{self._counts[op] - 1}"

    def _maker(self, x: Tensor) -> Node:
        if x not in self._makers:
            path = self._state.get(id(x), "")
            op = "parameter" if path and isinstance(x, nn.Parameter) else "buffer"
            self._makers[x] = self._tape.source(
                path.replace(".", "_") or self._name("constant"), op, x, path
            )
        return self._makers[x]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        makers = {
            id(x): (self._maker(x), x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)
        }
        result = op(*args, **kwargs)
        node = self._tape.add(
            self._name(name := _op_name(op)), name, self.paths[-1], dict(makers.values()), result
        )
        self._finder.observe(node, args, kwargs, result, lambda x: makers[id(x)][0])
        for x in tree_leaves(result):
            if isinstance(x, Tensor) and not isinstance(
                x, nn.Parameter
            ):  # `to` may return its input.
                self._makers[x] = node
        return result


class Hooked:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], tape: Tape, finder: Finder
    ) -> Any:
        watcher = _Watcher(
            self._model, {f"input_{n}": x for n, x in enumerate(args)} | kwargs, tape, finder
        )

        def leave(*_: Any) -> None:
            watcher.paths.pop()

        with contextlib.ExitStack() as stack:
            for path, module in self._model.named_modules():
                stack.enter_context(
                    module.register_forward_pre_hook(
                        lambda *_, path=path: watcher.paths.append(path)
                    )
                )
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
            with for_inspection(self._model), torch.inference_mode(), watcher:
                return self._model(*args, **kwargs)
