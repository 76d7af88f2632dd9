"""vLLM's modules without an engine, on either tested version."""

import contextlib
import copy
import functools
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from transformers import PixtralVisionConfig

from tests.support.checkpoints import VISION, randomise
from tests.support.vision_checkpoints import QWEN2_5, QWEN3, SIGLIP, randomise_vision

_QWENS = ("qwen2_5_vl", "qwen3_vl")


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
            for home in ("utils.torch_utils", *(f"model_executor.models.{x}" for x in _QWENS)):
                stack.enter_context(mock.patch(f"vllm.{home}.PIN_MEMORY", False, create=True))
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


# By kind: the class of its configuration, and the test sizes.
OTHER_TOWERS = {
    "qwen2_5": ("Qwen2_5_VLVisionConfig", QWEN2_5),
    "qwen3": ("Qwen3VLVisionConfig", QWEN3),
    "siglip": ("SiglipVisionConfig", SIGLIP),
    "idefics": ("Idefics3VisionConfig", SIGLIP),
}


def build_tower(kind, config):
    from vllm.model_executor.models import idefics2_vision_model, qwen2_5_vl, qwen3_vl, siglip

    return {
        "qwen2_5": qwen2_5_vl.Qwen2_5_VisionTransformer,
        "qwen3": qwen3_vl.Qwen3_VisionTransformer,
        "siglip": siglip.SiglipVisionTransformer,
        "idefics": idefics2_vision_model.Idefics2VisionTransformer,
    }[kind](config)


def holder(kind, dtype=torch.float32, build=build_tower, **changes):
    """A model with nothing but a `config` and a stock `tower`, one of `OTHER_TOWERS`."""
    from vllm.utils.torch_utils import set_default_torch_dtype

    config_class, sizes = OTHER_TOWERS[kind]
    config = getattr(transformers, config_class)(**sizes | changes)
    with set_default_torch_dtype(dtype):
        model = torch.nn.ModuleDict({"tower": build(kind, config)})
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:  # vLLM leaves biases uninitialised.
                weight.fill_(0 if name.endswith("bias") else 1)
    model.config = SimpleNamespace(vision_config=copy.deepcopy(config))
    return randomise_vision(model)


def replaced(model):
    """`model`, with its tower turned into ours."""
    from vllm_toy.integration.towers import find_towers
    from vllm_toy.models.replacements import replace

    (tower,) = find_towers(model)
    replace(tower)
    return model


def tower_inputs(model, sizes, dtype=torch.float32):
    """The arguments of a `holder`'s tower, for (frames, rows, columns). Tiles have one size."""
    config = model.config.vision_config
    generator = torch.Generator().manual_seed(0)
    if not hasattr(config, "spatial_merge_size"):
        shape = (sum(frames for frames, _, _ in sizes), 3, config.image_size, config.image_size)
        return (torch.randn(shape, generator=generator).to(dtype),)
    grid_thw = torch.tensor(sizes)
    shape = (int(grid_thw.prod(1).sum()), 3 * config.temporal_patch_size * config.patch_size**2)
    return torch.randn(shape, generator=generator).to(dtype), grid_thw
