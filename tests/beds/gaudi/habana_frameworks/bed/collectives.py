"""The `hccl` back end of torch.distributed: Gloo, on copies in the host's memory."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future


def _finished(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "hccl"

    # Torch keeps a group's name in its native back ends, and this group has none.
    def setGroupName(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    def allreduce(self, tensors, options):
        return self._in_place(self._gloo.allreduce, tensors, options)

    def broadcast(self, tensors, options):
        return self._in_place(self._gloo.broadcast, tensors, options)

    def _allgather_base(self, output, tensor, options):
        gathered = torch.empty_like(output, device="cpu")
        self._gloo._allgather_base(gathered, tensor.cpu().contiguous(), options).wait()
        return _finished([output.copy_(gathered)])

    def barrier(self, options=None):
        return self._gloo.barrier()

    def _in_place(self, collective, tensors, options):
        (tensor,) = tensors
        copy = tensor.cpu().contiguous()
        collective([copy], options).wait()
        return _finished([tensor.copy_(copy)])
