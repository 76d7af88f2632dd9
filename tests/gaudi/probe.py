"""Methods that tests add to vllm-gaudi's worker, and call through `collective_rpc`."""

import contextlib
from importlib.metadata import entry_points

import torch
from habana_frameworks.bed import compiler, counters

from tests.gaudi import faults

_planted = contextlib.ExitStack()


def _class_name(thing):
    return type(getattr(thing, "_orig_mod", thing)).__name__


class Probe:
    def plant(self, fault, module=""):
        planter = getattr(faults, fault)
        _planted.enter_context(planter(self.model_runner, self.get_model().get_submodule(module)))

    def unplant(self):
        _planted.close()

    def device_costs(self):
        """Reads from the device, and distinct shapes by op, since the last call."""
        costs = {"reads": counters.reads(), "shapes": counters.shapes()}
        counters.reset()
        return costs

    def classes(self, *modules):
        return [_class_name(self.get_model().get_submodule(name)) for name in modules]

    def compiled_modules(self):
        modules = self.get_model().named_modules()
        return [name for name, x in modules if isinstance(x, torch._dynamo.OptimizedModule)]

    def graphs(self):
        return [
            {"code": graph.code, "recipes": sorted(graph.recipes), "runs": graph.runs}
            for graph in compiler.graphs
        ]

    def plugin_order(self):
        return [entry.name for entry in entry_points(group="vllm.general_plugins")]

    def runner_facts(self):
        runner = self.model_runner
        return {
            "contiguous": runner.use_contiguous_pa,
            "merged": runner.use_merged_prefill,
            "prefill_batch": runner.max_prefill_batch_size,
            "moved_blocks": sum(
                block != place for block, place in enumerate(runner.defragmenter.fwd_mapping_table)
            ),
        }
