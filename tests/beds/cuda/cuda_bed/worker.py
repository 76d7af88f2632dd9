"""vLLM's GPU worker, less what takes a real driver: compilation and mapped memory."""

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.logger import init_logger
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu_worker import Worker

logger = init_logger("vllm.cuda_bed")

# Piecewise graphs are cut from compiled code. Their steps run eagerly, and full graphs stay.
_WITHOUT_PIECES = {
    CUDAGraphMode.PIECEWISE: CUDAGraphMode.NONE,
    CUDAGraphMode.FULL_AND_PIECEWISE: CUDAGraphMode.FULL_DECODE_ONLY,
}


def _compile_nothing(config: VllmConfig) -> None:
    """Only in the worker, so that an engine's configuration comes out as it would on a GPU."""
    compilation = config.compilation_config
    graphs = _WITHOUT_PIECES.get(compilation.cudagraph_mode, compilation.cudagraph_mode)
    if compilation.mode != CompilationMode.NONE or graphs != compilation.cudagraph_mode:
        logger.warning(
            "The CUDA bed compiles nothing, so it runs with cudagraph_mode %s instead of "
            "with mode %s and cudagraph_mode %s.",
            graphs.name,
            CompilationMode(compilation.mode).name,
            compilation.cudagraph_mode.name,
        )
    config.model_config.enforce_eager = graphs == CUDAGraphMode.NONE
    compilation.mode = CompilationMode.NONE
    compilation.cudagraph_mode = graphs
    config.kernel_config.enable_jit_warmup = False
    config.kernel_config.enable_cutedsl_warmup = False
    config.kernel_config.enable_flashinfer_autotune = False


class BedWorker(Worker):
    def __init__(self, vllm_config: VllmConfig, *args, **kwargs) -> None:
        _compile_nothing(vllm_config)
        # This kernel asks the driver how many of its programs can run at once. Torch's form runs.
        topk_topp_triton.is_supported = lambda vocab_size: False
        super().__init__(vllm_config, *args, **kwargs)

    def extensible_kv_cache_unsupported_reason(self) -> str:
        return "the CUDA bed has no driver to map memory"
