"""The platform class: what vLLM asks of a device, answered for the CPU."""

import ctypes
import functools
import os
from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_toy.errors import UnsupportedError
from vllm_toy.host import limits
from vllm_toy.log import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_OMP_PAUSE_HARD = 2


@functools.cache
def _make_openmp_fork_safe() -> None:
    # vLLM forks its engine, and a child that inherits a running OpenMP pool deadlocks in its
    # first parallel op. Spawning instead would break scripts that lack a __main__ guard.
    pause = ctypes.CDLL(torch._C.__file__).omp_pause_resource_all
    os.register_at_fork(before=lambda: pause(_OMP_PAUSE_HARD))


def _drop_backend_for_mixed_heads(vllm_config: "VllmConfig") -> None:
    """vLLM picks Triton by itself for a model with two head sizes. Our back end takes any."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    attention = vllm_config.attention_config
    if vllm_config.model_config is None or attention.backend != AttentionBackendEnum.TRITON_ATTN:
        return
    config = vllm_config.model_config.hf_text_config
    by_layer = getattr(config, "per_layer_config", None) or ()
    if len({getattr(layer, "head_dim", None) for layer in by_layer}) > 1:
        logger.info("The host platform uses its own attention back end in place of TRITON_ATTN.")
        attention.backend = None


class HostPlatform(Platform):
    # Out of tree, so that vLLM's layers take their torch paths: the wheel has no CPU kernels.
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    # The sampler's few compiled helpers would otherwise need a C++ compiler mid-request.
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser is None:  # An engine is being configured, not a --help page.
            logger.warning(
                "No accelerator was found, so vllm_toy's host platform will serve on the CPU. "
                "If this machine has a GPU or a Gaudi card, check its driver and vLLM plugin."
            )

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        # Compiling takes minutes on a CPU, so it happens only on request.
        compilation = vllm_config.compilation_config
        if compilation.mode is None:
            compilation.mode = CompilationMode.NONE
        # vLLM fills this in only where there are CUDA graphs, and needs it to compile.
        compilation.compile_sizes = compilation.compile_sizes or []
        # These passes put in kernels that exist only for GPUs.
        passes = compilation.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False
        # There is no device to overlap with.
        vllm_config.scheduler_config.async_scheduling = False
        _drop_backend_for_mixed_heads(vllm_config)
        limits.check_config(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_toy.host.worker.HostWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.kernel_config.enable_jit_warmup = False
        model = vllm_config.model_config
        if model is not None and model.is_mm_prefix_lm:
            # An image's first token needs the keys of its last, so they must share a step.
            vllm_config.scheduler_config.disable_chunked_mm_input = True
        _make_openmp_fork_safe()

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        return "vllm_toy.host.passes.HostPassManager"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        limits.check_request(params)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from vllm_toy.host.attention import HostAttentionBackend
        from vllm_toy.host.latent import LatentBackend

        backend = LatentBackend if attn_selector_config.use_mla else HostAttentionBackend
        reasons = backend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if reasons:
            raise UnsupportedError(f"the host platform cannot run this model: {'; '.join(reasons)}")
        return f"{backend.__module__}.{backend.__name__}"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> Any:
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

        # Each MLA layer builds one, though our back end never calls it.
        return MLAPrefillBackendEnum.CPU.get_class()

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.distributed.device_communicators.cpu_communicator.CpuCommunicator"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM has already seeded the CPU generator."""

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels are for CUDA. The worker registers the ones that it needs."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def opaque_attention_op(cls) -> bool:
        from vllm.config import CompilationMode, get_current_vllm_config_or_none

        # The op keeps the compiler out of attention. Without a compiler, it only costs time.
        config = get_current_vllm_config_or_none()
        return config is None or config.compilation_config.mode != CompilationMode.NONE

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True
