"""What torch says of the device: its properties, memory, streams and events."""

import contextlib
import os
import sys
from types import SimpleNamespace

import torch
import torch._dynamo  # It inspects torch's own streams and events as it loads.

NAME = "H100 emulated on the CPU"
CAPABILITY = (9, 0)
_MEMORY_VARIABLE = "CUDA_BED_MEMORY_MIB"


def memory_bytes() -> int:
    """Nothing is counted against this, so all of it is left for the KV cache."""
    text = os.environ.get(_MEMORY_VARIABLE, "512")
    if not text.isdecimal() or int(text) == 0:
        raise ValueError(f"{_MEMORY_VARIABLE} must be a positive whole number, not {text!r}")
    return int(text) * 2**20


def _nothing(*args, **kwargs) -> None:
    """Work is done by the time that it has been queued, so there is nothing to order or await."""


def _always(value):
    return lambda *args, **kwargs: value


class Event:
    __init__ = record = wait = synchronize = _nothing
    query = _always(True)
    elapsed_time = _always(0.0)


class Stream(contextlib.AbstractContextManager):
    __init__ = __exit__ = wait_event = wait_stream = synchronize = _nothing
    query = _always(True)
    device = torch.device("cpu")
    cuda_stream = stream_id = device_index = device_type = 0

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def install() -> None:
    memory = memory_bytes()
    properties = SimpleNamespace(
        name=NAME,
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        total_memory=memory,
        multi_processor_count=132,
        shared_memory_per_block_optin=227 * 1024,
        is_integrated=False,
    )
    for_both = {
        "current_stream": _always(Stream()),
        "synchronize": _nothing,
        "empty_cache": _nothing,
        "reset_peak_memory_stats": _nothing,
        "memory_stats": _always({}),
        "memory_allocated": _always(0),
        "memory_reserved": _always(0),
        "max_memory_allocated": _always(0),
    }
    for_accelerator = {
        "device_count": _always(int(os.environ.get("CUDA_BED_DEVICES", "1"))),
        "current_device_index": _always(0),
        "set_device_index": _nothing,
        "set_stream": _nothing,
        "empty_host_cache": _nothing,
        "get_memory_info": _always((memory, memory)),
    }
    for_cuda = {
        "Event": Event,
        "Stream": Stream,
        "stream": _always(contextlib.nullcontext()),
        "_set_stream_by_id": _nothing,  # vLLM holds on to `set_stream`, which calls this.
        "current_device": _always(0),
        "set_device": _nothing,
        "_exchange_device": _always(0),  # These two are `with torch.cuda.device(...)`.
        "_maybe_exchange_device": _always(0),
        "get_device_name": _always(NAME),
        "get_device_capability": _always(CAPABILITY),
        "get_device_properties": _always(properties),
        "mem_get_info": _always((memory, memory)),
    }
    vars(torch.accelerator).update(for_both | for_accelerator)
    vars(torch.cuda).update(for_both | for_cuda)
    torch.Event = Event
    torch.Stream = Stream
    torch.Tensor.record_stream = _nothing
    # This extension links to a real driver. vLLM does without it if it is absent.
    sys.modules["vllm.cumem_allocator"] = None
