"""vLLM's compiler passes, without the one that looks up its CUDA kernels.

vLLM imports this module by its path, and only if it compiles.
"""

from typing import Any

from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass


class _NoPass(VllmInductorPass):
    def __call__(self, graph: Any) -> None:
        """Do nothing: the graph has no CUDA kernels to rewrite."""


class HostPassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        super().configure(config)
        self.fix_functionalization = _NoPass(config)
