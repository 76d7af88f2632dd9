"""vLLM's CPU communicator, with the two collectives that experts need under data parallelism."""

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class HostCommunicator(CpuCommunicator):
    """Each rank has its entry of `sizes` along `dim`. Without `sizes`, all have as many."""

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if not isinstance(input_, Tensor):
            return [self._gather_unequal(x, dim, sizes) for x in input_]
        return self._gather_unequal(input_, dim, sizes)

    def _gather_unequal(self, x: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        sizes = sizes or [x.shape[dim]] * self.world_size
        shares = [x.new_zeros(*x.shape[:dim], size, *x.shape[dim:][1:]) for size in sizes]
        shares[self.rank_in_group] = x
        return self.all_reduce(torch.cat(shares, dim))  # Gloo gathers only equal sizes.

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        shares = sizes or input_.shape[dim] // self.world_size
        return self.all_reduce(input_.clone()).split(shares, dim)[self.rank_in_group]
