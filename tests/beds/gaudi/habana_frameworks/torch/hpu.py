"""`torch.hpu`, for one device that has finished each op by the time it returns."""

import contextlib
import os
import types

import torch

Stream = torch.Stream
Event = torch.Event


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    """There is only one."""


def device(device):
    return contextlib.nullcontext()


def get_device_name(device=None):
    return "emulated Gaudi 2"


def get_amp_supported_dtype():
    return [torch.bfloat16]


def synchronize(device=None):
    """Nothing is ever under way."""


def current_stream(device=None):
    return Stream()


def stream(stream):
    return contextlib.nullcontext()


def mem_get_info(device=None):
    """Free and total bytes. Weights do not count, so this only sets the size of the KV cache."""
    free = int(float(os.environ["GAUDI_BED_CACHE_GIB"]) * 2**30)
    return free, free


def manual_seed_all(seed):
    torch.default_generator.manual_seed(seed)


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)


def _is_in_bad_fork():
    return False


random = types.SimpleNamespace(manual_seed_all=manual_seed_all)
