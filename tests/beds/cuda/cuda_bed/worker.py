"""vLLM's GPU worker, less what takes a real driver: graphs, compilation and mapped memory."""

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import Worker

logger = init_logger("vllm.cuda_bed")


def _run_eagerly(config: VllmConfig) -> None:
    """Only in the worker, so that an engine's configuration comes out as it would on a GPU."""
    compilation = config.compilation_config
    if compilation.mode != CompilationMode.NONE or compilation.cudagraph_mode != CUDAGraphMode.NONE:
        logger.warning(
            "The CUDA bed neither compiles nor captures graphs, so it runs eagerly instead of "
            "with mode %s and cudagraph_mode %s.",
            CompilationMode(compilation.mode).name,
            compilation.cudagraph_mode.name,
        )
    config.model_config.enforce_eager = True
    compilation.mode = CompilationMode.NONE
    compilation.cudagraph_mode = CUDAGraphMode.NONE
    config.kernel_config.enable_jit_warmup = False
    config.kernel_config.enable_cutedsl_warmup = False
    config.kernel_config.enable_flashinfer_autotune = False


class BedWorker(Worker):
    def __init__(self, vllm_config: VllmConfig, *args, **kwargs) -> None:
        _run_eagerly(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)

    def extensible_kv_cache_unsupported_reason(self) -> str:
        return "the CUDA bed has no driver to map memory"
