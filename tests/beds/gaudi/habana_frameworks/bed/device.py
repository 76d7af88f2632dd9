"""Gives torch a device named `hpu`. Torch calls `attach` on import, as it does Habana's bridge."""

import os

import torch

from habana_frameworks.bed import attention, collectives
from habana_frameworks.torch import hpu


def attach():
    torch.ops.load_library(os.environ["GAUDI_BED_LIBRARY"])
    torch.utils.rename_privateuse1_backend("hpu")
    torch._register_device_module("hpu", hpu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=False)
    torch.distributed.Backend.register_backend("hccl", collectives.Group, devices=["hpu"])
    attention.register()
