"""vllm-gaudi's towers without an engine. Only for programs that run on the bed."""

import contextlib
from unittest import mock

import torch

from tests.support import modules
from vllm_toy.models.base import Replacement


@contextlib.contextmanager
def gaudi_context():
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    with modules.vllm_context():
        yield


def _build(kind, config):
    from vllm_gaudi.models.qwen2_5_vl import Qwen2_5_VisionTransformerStaticShape

    if kind == "qwen2_5":
        return Qwen2_5_VisionTransformerStaticShape(config)
    return modules.build_tower(kind, config)


def gaudis_tower(kind, blank=False, **sizes):
    """A `holder` of the tower that vllm-gaudi serves with, on the device. `blank`: any weights."""
    from vllm.model_executor.models import pixtral
    from vllm_gaudi.models.pixtral import HPUVisionTransformer

    with contextlib.ExitStack() as stack:
        if blank:
            unchanged = dict.fromkeys(("randomise", "randomise_vision"), lambda model: model)
            stack.enter_context(mock.patch.multiple(modules, **unchanged))
        if kind != "pixtral":
            return modules.holder(kind, torch.bfloat16, _build, **sizes).to("hpu")
        stack.enter_context(mock.patch.object(pixtral, "VisionTransformer", HPUVisionTransformer))
        tower = modules.stock_tower("mistral", torch.bfloat16, **sizes)
    return torch.nn.ModuleDict({"tower": tower}).to("hpu")


def _noise(shape, dtype, device):
    return torch.randn(shape, dtype=dtype).to(device)


def run_tower(model, grids, fill=_noise):
    """Call the tower as its model does, with pixels where vllm-gaudi's runner would put them."""
    from vllm_gaudi.extension.bucketing.vision import HPUVisionBucketManager

    tower = model.tower
    stay_on_host = isinstance(tower, Replacement) and tower.pixel_inputs

    def pixels(*shape):
        return fill(shape, dtype=torch.bfloat16, device="cpu" if stay_on_host else "hpu")

    if not hasattr(model, "config"):
        size = tower.args.patch_size
        return tower([pixels(3, rows * size, columns * size) for rows, columns in grids])
    config = model.config.vision_config
    if not hasattr(config, "spatial_merge_size"):
        mask = torch.ones(len(grids), *grids[0], dtype=torch.bool).to("hpu")
        return tower(pixels(len(grids), 3, config.image_size, config.image_size), mask)
    grid_thw = torch.tensor([(1, *grid) for grid in grids])
    patches = pixels(int(grid_thw.prod(1).sum()), 6 * config.patch_size**2)
    if hasattr(tower, "get_image_embeds"):
        buckets = HPUVisionBucketManager("qwen2_5_vl")
        return tower.get_image_embeds(patches, grid_thw, buckets)
    return tower(patches, grid_thw)
