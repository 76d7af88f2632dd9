"""vLLM's compiler passes, without the one that looks up its CUDA kernels."""

from typing import Any

from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass


class _NoPass(VllmInductorPass):
    def __call__(self, graph: Any) -> None:
        """There are no such kernels in the graph to rewrite."""


class HostPassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        super().configure(config)
        self.fix_functionalization = _NoPass(config)
