"""Runs a model onto a tape by interpreting its exported graph."""

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_unflatten

from vllm_toy.errors import InputError, UnsupportedError
from vllm_toy.workbench.finder import Finder
from vllm_toy.workbench.formula import AtenCall
from vllm_toy.workbench.inspection import Inputs, for_inspection
from vllm_toy.workbench.graph import Node, Tape, op_name

DynamicShapes = dict[str, object] | tuple[object, ...] | list[object] | None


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


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, tape: Tape, finder: Finder) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._tape = tape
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
            self._nodes[node] = self._tape.source(node.name, "input", result)
        elif node.op == "get_attr" and isinstance(result, Tensor):
            op = "parameter" if isinstance(result, nn.Parameter) else "buffer"
            self._nodes[node] = self._tape.source(node.name, op, result, str(node.target))
        elif node.op == "call_function" and result is not None:
            self._nodes[node] = self._record_call(node, result)
        return result

    def _record_call(self, node: fx.Node, result: object) -> Node:
        parents = [parent for parent in node.all_input_nodes if parent in self._nodes]
        inputs = {self._nodes[parent]: self.env[parent] for parent in parents}
        made = self._tape.add(node.name, op_name(node.target), _module_of(node), inputs, result)

        def maker_of(x: Tensor) -> Node:
            return next(parent for parent, value in inputs.items() if value is x)

        if isinstance(result, Tensor):
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            self._finder.observe(AtenCall(made, args, kwargs, result, maker_of))
        return made


class Exported:
    def __init__(self, model: nn.Module, example: Inputs, dynamic_shapes: DynamicShapes) -> None:
        try:
            with for_inspection(model), torch.no_grad():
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
        self._graph = program.module()
        self._output_spec = program.call_spec.out_spec
        self._num_args = len(example.args)
        self._keywords = list(example.kwargs)

    def run(self, inputs: Inputs, tape: Tape, finder: Finder) -> object:
        if len(inputs.args) != self._num_args or set(inputs.kwargs) != set(self._keywords):
            expected = ", ".join(self._keywords) or self._num_args
            raise InputError(f"the graph takes the same inputs as the example: {expected}")
        in_example_order = [inputs.kwargs[name] for name in self._keywords]
        leaves = tree_leaves((inputs.args, in_example_order))
        interpreter = _Interpreter(self._graph, tape, finder)
        try:
            with torch.no_grad():
                outputs = interpreter.run(*leaves, enable_io_processing=False)
        except AssertionError as error:  # From the graph's guards.
            raise InputError(
                f"these inputs do not fit the graph's dynamic_shapes ({error})"
            ) from None
        return tree_unflatten(outputs, self._output_spec)
