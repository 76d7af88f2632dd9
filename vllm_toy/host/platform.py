"""The platform class, which answers vLLM's questions about a device for the CPU.

What the platform does not support, it refuses by name before that can fail obscurely.
"""

import ctypes
import functools
import os
from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_toy.errors import UnsupportedError
from vllm_toy.log import logger
from vllm_toy.reference.quirks import quirks_of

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
    """Undo vLLM's own choice of Triton for a model with two head sizes. Ours takes any size."""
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
    """The CPU as an out-of-tree platform, for a vLLM wheel that was built for CUDA."""

    # Out of tree, so that vLLM's layers take their torch paths: the wheel has no CPU kernels.
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    # vLLM places Ray workers only by an accelerator's name. Ray does not check that one exists.
    ray_device_key = "GPU"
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
        if not compilation.mode:  # Unset, it is None, or from vLLM 0.36 on another false value.
            compilation.mode = CompilationMode.NONE
        # vLLM fills this in only where there are CUDA graphs, and needs it to compile.
        compilation.compile_sizes = compilation.compile_sizes or []
        # These passes put in kernels that exist only for GPUs.
        passes = compilation.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False
        # There is no device to overlap with.
        vllm_config.scheduler_config.async_scheduling = False
        _drop_backend_for_mixed_heads(vllm_config)
        _check_config(vllm_config)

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
        _check_request(params)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from vllm_toy.host.attention import HostAttentionBackend, LatentBackend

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
        return "vllm_toy.host.communicator.HostCommunicator"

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
        """Do nothing: there is only one device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Do nothing: vLLM has already seeded the CPU generator."""

    @classmethod
    def import_kernels(cls) -> None:
        """Import none: the wheel's kernels are for CUDA, and the worker registers its own."""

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


def refuse(asked_for: dict[str, object]) -> None:
    """Fail, naming each feature whose value is true."""
    refused = [name for name, wanted in asked_for.items() if wanted]
    if refused:
        raise UnsupportedError(f"the host platform does not support {', '.join(refused)}")


def _check_config(config: "VllmConfig") -> None:
    model = config.model_config
    if model is None:
        return
    parallel = config.parallel_config
    backend = config.attention_config.backend
    cache_dtype = config.cache_config.cache_dtype
    cache_dtypes = ("auto", "fp8", "fp8_e4m3", str(model.dtype).removeprefix("torch."))
    asked_for = {
        f"quantised weights ({model.quantization})": model.quantization,
        f"the KV cache dtype {cache_dtype}": cache_dtype not in cache_dtypes,
        f"the attention back end {getattr(backend, 'name', backend)}": backend,
        "sparse attention": hasattr(model.hf_text_config, "index_topk"),
        "state-space layers, or linear attention other than Qwen's": (
            (model.is_hybrid or model.is_attention_free)
            and not quirks_of(model.hf_text_config.model_type).has_gated_delta_net
        ),
        "--use-replayssm": config.cache_config.use_replayssm,
        "expert load balancing": parallel.enable_eplb,
        "encoder-decoder models": model.is_encoder_decoder,
        "pooling models": model.runner_type == "pooling",
        "sleep mode": model.enable_sleep_mode,
        "LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        "KV transfer": config.kv_transfer_config,
        # vLLM would start a cluster without GPUs, and wait half an hour for one.
        "Ray, unless RAY_ADDRESS names a cluster that was started with --num-gpus": (
            parallel.use_ray and not os.environ.get("RAY_ADDRESS")
        ),
    }
    refuse(asked_for)


def _check_request(params: Any) -> None:
    """Refuse what would overflow the sampler's tables, where it would stop the engine."""
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.worker.cpu import logits_processors as sampler

    stops = params.all_stop_token_ids if params.min_tokens else None
    for name, entries, limit in (
        ("allowed_token_ids", params.allowed_token_ids, sampler.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, sampler.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", stops, sampler.MAX_NUM_STOP_TOKEN_IDS),
    ):
        if entries and len(entries) > limit:
            raise VLLMValidationError(
                f"the host platform supports at most {limit} entries in {name}",
                parameter=name,
                value=len(entries),
            )
