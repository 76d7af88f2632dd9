"""The worker: vLLM's CPU worker without the parts that need its compiled extension."""

import contextlib
import ctypes
import platform
from typing import Any

import psutil
import torch
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.distributed.pp_transport import create_pp_transport
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment

from vllm_toy.errors import UnsupportedError
from vllm_toy.host import experts, layers, linear_attention, runner_ops
from vllm_toy.log import logger
from vllm_toy.ops import native

_GIB = 2**30
_USUAL_CACHE_BYTES = 2 * _GIB
# A recurrent layer keeps a request's present state, and the one at its last block boundary.
_RECURRENT_BLOCKS = 2

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def _keep_freed_memory() -> None:
    """Stop glibc returning freed activations to the system: each layer would fault them in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # The most that it documents.
        mallopt(_M_TRIM_THRESHOLD, _GIB // 2)


class HostWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # CPUWorker's own constructor only binds NUMA memory, with a kernel that is not there.
        Worker.__init__(self, *args, **kwargs)
        runner_ops.register()
        experts.register()
        linear_attention.register()
        native.library()  # Built now, so that no request waits for it.

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = StandaloneCPUModelRunner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        # Worker.load_model would go on to cut torch down to one thread, as suits a GPU.
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.load_model(load_dummy_weights=load_dummy_weights)
            if self.model_config.is_mm_prefix_lm:
                # Our kernel applies a window within an image. Told nothing, the runner would
                # leave an image that is longer than the window causal, in every layer.
                self.get_model().mm_prefix_clamp_sliding_window = True
            if self.compilation_config.mode == CompilationMode.NONE:  # Else the compiler tunes it.
                layers.fuse_norms(self.get_model())
                layers.widen_convolutions(self.get_model())
                if layers.can_pack_weights():
                    layers.pack_weights(self.get_model())
        runner = self.model_runner
        self._pp_transport = create_pp_transport(self.vllm_config, runner.intermediate_tensors)
        _keep_freed_memory()

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def determine_available_memory(self) -> int:
        """Size the KV cache from the model, not from a profiling run."""
        if self.compilation_config.mode != CompilationMode.NONE:
            self.model_runner.warming_up_model()
        free = psutil.virtual_memory().available // self.parallel_config.world_size_across_dp
        size = self.cache_config.kv_cache_memory_bytes
        if size is None:
            size = min(self._useful_cache_bytes(), free // 2)
        elif size > free:
            raise UnsupportedError(
                f"--kv-cache-memory-bytes asks for {size / _GIB:.1f} GiB per worker, "
                f"but only {free / _GIB:.1f} GiB is free"
            )
        logger.info("The KV cache takes %.2f GiB; --kv-cache-memory-bytes sets it.", size / _GIB)
        return size

    def _useful_cache_bytes(self) -> int:
        """The usual size, raised to fit the longest request, and cut to what could be filled."""
        per_request = 0
        for layer in self.model_runner.get_kv_cache_layer_configs().values():
            if isinstance(layer.spec, MambaSpec):
                blocks = _RECURRENT_BLOCKS
            else:
                blocks = self.model_config.max_model_len // layer.spec.block_size
            # Two spare blocks: vLLM reserves a null block, and the last block is partly filled.
            per_request += (blocks + 2) * layer.spec.page_size_bytes
        fillable = per_request * self.scheduler_config.max_num_seqs
        return min(fillable, max(per_request, _USUAL_CACHE_BYTES))
