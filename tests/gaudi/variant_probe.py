"""A probe that plants faults in vllm-gaudi's MLA."""

import contextlib

import torch

from tests.gaudi import faults, probe


def cached_latents(runner, layer):
    """Every fourth slot of the cache receives the wrong sign."""

    def corrupt(module, args):
        entries, cache, slots = args
        return torch.where(slots[:, None] % 4 == 1, -entries, entries), cache, slots

    return layer.impl.latent_cache_k.register_forward_pre_hook(corrupt)


@contextlib.contextmanager
def absorbed_values_off(runner, layer):
    """Only decode uses these weights."""
    sound = layer.W_UV.data
    layer.W_UV.data = sound * 1.25
    yield
    layer.W_UV.data = sound


class Probe(probe.Probe):
    def plant(self, fault, module=""):
        planter = globals().get(fault) or getattr(faults, fault)
        layer = self.get_model().get_submodule(module)
        probe._planted.enter_context(planter(self.model_runner, layer))
