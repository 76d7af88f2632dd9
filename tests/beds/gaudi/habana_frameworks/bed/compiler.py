"""`torch.compile(backend="hpu_backend")`: Dynamo traces for real, and the graph runs op by op."""

import dataclasses

import torch


@dataclasses.dataclass
class Graph:
    module: torch.fx.GraphModule
    # The sets of input shapes that it has run with. A card compiles a recipe for each.
    recipes: set = dataclasses.field(default_factory=set)
    runs: int = 0

    @property
    def code(self):
        return self.module.code


graphs = []


def hpu_backend(module, example_inputs, options=None):
    graph = Graph(module)
    graphs.append(graph)

    def run(*inputs):
        graph.runs += 1
        graph.recipes.add(tuple(tuple(x.shape) for x in inputs if isinstance(x, torch.Tensor)))
        return module(*inputs)

    return run
