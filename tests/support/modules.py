"""vLLM's modules without an engine, on either tested version."""

import contextlib
import functools
import tempfile
from unittest import mock

import torch
from transformers import PixtralVisionConfig

from tests.support.checkpoints import VISION, randomise


@functools.cache
def _start_process_group():
    from vllm import distributed

    distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
    distributed.initialize_model_parallel(1, 1)


@contextlib.contextmanager
def vllm_context():
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.platforms import current_platform

    with contextlib.ExitStack() as stack:
        if not current_platform.device_type:  # vLLM 0.26 finds no platform on a CPU.
            from vllm.platforms.interface import PlatformEnum

            facts = {"_enum": PlatformEnum.OOT, "device_type": "cpu", "device_name": "cpu"}
            stack.enter_context(mock.patch.multiple(type(current_platform), create=True, **facts))
        config = VllmConfig(device_config=DeviceConfig("cpu"))
        stack.enter_context(set_current_vllm_config(config))
        _start_process_group()
        yield config


def stock_tower(form, dtype=torch.float32, **changes):
    """`form` is "mistral" or "hf". The weights depend on the sizes alone."""
    from vllm.model_executor.models import pixtral
    from vllm.utils.torch_utils import set_default_torch_dtype

    sizes = VISION | changes
    with set_default_torch_dtype(dtype):
        if form == "hf":
            tower = pixtral.PixtralHFVisionModel(
                PixtralVisionConfig(**sizes), require_post_norm=False
            )
        else:
            sizes = {name: x for name, x in sizes.items() if name not in ("head_dim", "hidden_act")}
            tower = pixtral.VisionTransformer(
                pixtral.VisionEncoderArgs(
                    **sizes, num_channels=3, rope_theta=1e4, image_token_id=10
                )
            )
    return randomise(tower)


def pixels(grids, patch_size=VISION["patch_size"], dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(3, rows * patch_size, columns * patch_size, generator=generator).to(dtype)
        for rows, columns in grids
    ]
