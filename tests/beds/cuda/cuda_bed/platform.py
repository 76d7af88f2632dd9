"""vLLM's CUDA platform, with the choices that a CPU forces."""

import os

import torch
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from cuda_bed import arithmetic, device, flex, graphs, interpreter, kernels, tensors

_BACKENDS = (AttentionBackendEnum.TRITON_ATTN, AttentionBackendEnum.FLEX_ATTENTION)
# Warm-up fills a whole batch, which at a GPU's defaults takes the interpreter many minutes.
_DEFAULT_BATCH_TOKENS = 2048
_DEFAULT_BATCH_REQUESTS = 4

# Stages of a pipeline then talk through torch's process groups, which are Gloo's here.
os.environ |= {"VLLM_DISABLE_PYNCCL": "1", "VLLM_PP_TRANSPORT": "nccl"}

for part in (device, tensors, kernels, flex, arithmetic, interpreter, graphs):
    part.install()


def _batch_defaults(*args, **kwargs):
    from vllm.usage.usage_lib import UsageContext

    tokens = dict.fromkeys(UsageContext, _DEFAULT_BATCH_TOKENS)
    requests = dict.fromkeys(UsageContext, _DEFAULT_BATCH_REQUESTS)
    return tokens, requests


class BedPlatform(NonNvmlCudaPlatform):
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def device_count(cls) -> int:
        return torch.accelerator.device_count()

    @classmethod
    def is_arch_support_pdl(cls) -> bool:
        return False  # Kernels would use inline assembly, which the interpreter lacks.

    @classmethod
    def pre_register_and_update(cls, parser=None) -> None:
        from vllm.engine.arg_utils import EngineArgs

        EngineArgs.get_batch_defaults = _batch_defaults

    @classmethod
    def check_and_update_config(cls, vllm_config) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "cuda_bed.worker.BedWorker"
        super().check_and_update_config(vllm_config)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None) -> str:
        backend = selected_backend or _BACKENDS[0]
        if backend not in _BACKENDS:
            raise ValueError(
                f"The CUDA bed cannot run {backend.name}, whose kernels need a GPU; "
                "choose TRITON_ATTN or FLEX_ATTENTION."
            )
        return super().get_attn_backend_cls(backend, attn_selector_config, num_heads)

    @classmethod
    def get_supported_vit_attn_backends(cls) -> list[AttentionBackendEnum]:
        return [AttentionBackendEnum.TORCH_SDPA, AttentionBackendEnum.TRITON_ATTN]
