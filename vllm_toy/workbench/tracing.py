"""Runs a model and records each of its ops, by hooks or by interpreting its exported graph.

Both ways add the ops to an `OpGraph` and show them to an `AttentionFinder`, so they give the same
findings.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from vllm_toy.errors import InputError, UnsupportedError
from vllm_toy.workbench.finder import AtenCall, AttentionFinder
from vllm_toy.workbench.graph import Node, OpGraph, tensors_in

DynamicShapes = dict[str, object] | tuple[object, ...] | list[object] | None


class ModelInputs(NamedTuple):
    """The arguments of one forward pass."""

    args: tuple[object, ...]
    kwargs: dict[str, object]


@contextlib.contextmanager
def without_dropout_or_cache(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode and turn its KV cache off, until the block ends."""
    was_training = {module: module.training for module in model.modules()}
    caching_configs = []
    for module in model.modules():
        config = getattr(module, "config", None)
        if config is not None and getattr(config, "use_cache", False):
            caching_configs.append(config)
    model.eval()
    for config in caching_configs:
        config.use_cache = False
    try:
        yield
    finally:
        for config in caching_configs:
            config.use_cache = True
        for module, training in was_training.items():
            module.training = training


class HookedModel:
    """Runs the model as it is, and intercepts its ops in the dispatcher."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def run(self, inputs: ModelInputs, graph: OpGraph, finder: AttentionFinder) -> object:
        """Return the model's output."""
        recorder = _OpRecorder(self._model, inputs, graph, finder)
        with (
            _tracking_modules(self._model, recorder.module_stack),
            without_dropout_or_cache(self._model),
            torch.inference_mode(),
            recorder,
        ):
            return self._model(*inputs.args, **inputs.kwargs)


class _OpRecorder(TorchDispatchMode):
    """Records each op that is dispatched, with the module that is running.

    In inference mode it sees whole ops, such as `linear`, as an exported graph has them.
    """

    def __init__(
        self, model: nn.Module, inputs: ModelInputs, graph: OpGraph, finder: AttentionFinder
    ) -> None:
        super().__init__()
        self.module_stack = [""]
        self._graph = graph
        self._finder = finder
        state = (*model.named_parameters(), *model.named_buffers())
        self._state_paths = {id(x): path for path, x in state}
        self._uses: Counter[str] = Counter()
        self._producers = WeakIdKeyDictionary()
        numbered = {f"input_{index}": value for index, value in enumerate(inputs.args)}
        for name, value in (numbered | inputs.kwargs).items():
            if isinstance(value, Tensor):
                self._producers[value] = graph.add_source(name, "input", value)

    def _unique_name(self, op: str) -> str:
        earlier = self._uses[op]
        self._uses[op] += 1
        return f"{op}_{earlier}" if earlier else op

    def _producer(self, x: Tensor) -> Node:
        """The node that made `x`. A tensor that no op made gets a parameter or buffer node."""
        if x not in self._producers:
            path = self._state_paths.get(id(x), "")
            name = path.replace(".", "_") or self._unique_name("constant")
            op = "parameter" if path and isinstance(x, nn.Parameter) else "buffer"
            self._producers[x] = self._graph.add_source(name, op, x, path)
        return self._producers[x]

    def __torch_dispatch__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        arguments = {id(x): x for x in tensors_in((args, kwargs))}
        inputs = {self._producer(x): x for x in arguments.values()}
        result = function(*args, **kwargs)
        op = _op_name(function)
        node = self._graph.add_op(self._unique_name(op), op, self.module_stack[-1], inputs, result)
        if isinstance(result, Tensor):
            self._finder.observe(AtenCall(node, args, kwargs, result, self._producer))
        for x in tensors_in(result):
            if not isinstance(x, nn.Parameter):  # `to` may return its input.
                self._producers[x] = node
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


class ExportedModel:
    """Exports the model once with `torch.export`, and runs that graph node by node."""

    def __init__(
        self, model: nn.Module, example: ModelInputs, dynamic_shapes: DynamicShapes
    ) -> None:
        try:
            with without_dropout_or_cache(model), torch.no_grad():
                # Guards wait for the run, since torch 2.11 cannot prove that min(L, 2 * L) == L.
                program = torch.export.export(
                    model,
                    example.args,
                    example.kwargs,
                    dynamic_shapes=dynamic_shapes,
                    prefer_deferred_runtime_asserts_over_guards=True,
                )
        except Exception as error:  # Export raises whatever the model's code does.
            raise UnsupportedError(
                f"torch.export cannot trace {type(model).__name__} ({_first_line(error)}). "
                "ToyModel(..., mode='hooks') gives the same findings without a graph."
            ) from error
        self._module = program.module()
        self._output_spec = program.call_spec.out_spec
        self._num_args = len(example.args)
        self._keywords = list(example.kwargs)

    def run(self, inputs: ModelInputs, graph: OpGraph, finder: AttentionFinder) -> object:
        """Return the model's output."""
        if len(inputs.args) != self._num_args or set(inputs.kwargs) != set(self._keywords):
            expected = ", ".join(self._keywords) or self._num_args
            raise InputError(f"the graph takes the same inputs as the example: {expected}")
        in_example_order = [inputs.kwargs[name] for name in self._keywords]
        leaves = tree_leaves((inputs.args, in_example_order))
        interpreter = _Interpreter(self._module, graph, finder)
        try:
            with torch.no_grad():
                outputs = interpreter.run(*leaves, enable_io_processing=False)
        except AssertionError as error:  # From the graph's guards.
            raise InputError(
                f"these inputs do not fit the graph's dynamic_shapes ({error})"
            ) from None
        return tree_unflatten(outputs, self._output_spec)


class _Interpreter(fx.Interpreter):
    """Runs an exported graph and records each of its nodes."""

    def __init__(self, module: fx.GraphModule, graph: OpGraph, finder: AttentionFinder) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._graph = graph
        self._finder = finder
        self._nodes: dict[fx.Node, Node] = {}

    def run_node(self, node: fx.Node) -> object:
        if node.target is torch.ops.aten._assert_scalar.default:
            args, _ = self.fetch_args_kwargs_from_env(node)
            holds, message = args
            if not holds:
                raise AssertionError(message)  # As the graph's other guards do.
        result = super().run_node(node)
        if node.op == "placeholder":
            self._nodes[node] = self._graph.add_source(node.name, "input", result)
        elif node.op == "get_attr" and isinstance(result, Tensor):
            op = "parameter" if isinstance(result, nn.Parameter) else "buffer"
            self._nodes[node] = self._graph.add_source(node.name, op, result, str(node.target))
        elif node.op == "call_function" and result is not None:
            self._nodes[node] = self._record_call(node, result)
        return result

    def _record_call(self, node: fx.Node, result: object) -> Node:
        parents = [parent for parent in node.all_input_nodes if parent in self._nodes]
        inputs = {self._nodes[parent]: self.env[parent] for parent in parents}
        made = self._graph.add_op(
            node.name, _op_name(node.target), _module_of(node), inputs, result
        )

        def producer_of(x: Tensor) -> Node:
            return next(parent for parent, value in inputs.items() if value is x)

        if isinstance(result, Tensor):
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            self._finder.observe(AtenCall(made, args, kwargs, result, producer_of))
        return made


def _first_line(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:400]}"


def _module_of(node: fx.Node) -> str:
    """The path of the innermost module that was running."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    if not stack:
        return ""
    path, _class_name = stack[-1]
    return path


def _op_name(target: object) -> str:
    """The name of an op without its overload: "add" for `aten.add.Tensor`."""
    full_name = getattr(target, "__name__", str(target))
    return full_name.partition(".")[0]
