"""Methods that tests add to the GPU worker. They watch it without the plugin's help."""

import contextlib
import functools
import pkgutil
from unittest import mock

import torch
from vllm.platforms import current_platform

from tests.cuda.transfers import Transfers


def _class_of(instance):
    return f"{type(instance).__module__}.{type(instance).__name__}"


def _starts(scheduled):
    """By request, the position of its first token in a step."""
    cached = scheduled.scheduled_cached_reqs
    starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    return starts | {new.req_id: new.num_computed_tokens for new in scheduled.scheduled_new_reqs}


class _Schedule:
    def __init__(self):
        self.pieces = []
        self.preempted = []
        self._steps = 0
        self._unread_outputs = set()

    def execute_model(self, execute, scheduled):
        self._steps += 1
        self.preempted += scheduled.preempted_req_ids or ()
        starts = _starts(scheduled)
        for request, length in scheduled.num_scheduled_tokens.items():
            piece = {
                "step": self._steps,
                "request": request,
                "start": starts[request],
                "length": length,
                "overlapped": bool(self._unread_outputs),
            }
            self.pieces.append(piece)
        return execute(scheduled)

    def sample_tokens(self, sample, grammar):
        output = sample(grammar)
        if hasattr(output, "get_output"):
            self._unread_outputs.add(self._steps)
            output.get_output = functools.partial(self._read, output.get_output, self._steps)
        return output

    def _read(self, get_output, step):
        self._unread_outputs.discard(step)
        return get_output()


class Probe:
    def init_worker_extension(self):
        self.planted = contextlib.ExitStack()
        self.schedule = _Schedule()
        self.execute_model = functools.partial(self.schedule.execute_model, self.execute_model)
        self.sample_tokens = functools.partial(self.schedule.sample_tokens, self.sample_tokens)

    def take_schedule(self):
        """What has been scheduled since the last call."""
        taken = {"pieces": self.schedule.pieces, "preempted": self.schedule.preempted}
        self.schedule.pieces = []
        self.schedule.preempted = []
        return taken

    def describe(self):
        layers = {
            name: {
                "backend": module.attn_backend.get_name(),
                "heads": module.num_heads,
                "cache_bytes_per_value": module.kv_cache.element_size(),
            }
            for name, module in self.get_model().named_modules()
            if hasattr(module, "kv_cache")
        }
        return {
            "is_cuda": current_platform.is_cuda(),
            "runner": _class_of(self.model_runner),
            "layers": layers,
        }

    def replays(self):
        return torch.cuda.CUDAGraph.replays

    def plant(self, fault, module):
        planter = pkgutil.resolve_name(fault if ":" in fault else f"tests.cuda.faults:{fault}")
        self.planted.enter_context(planter(self.get_model().get_submodule(module)))

    def forget_the_cache_layout(self):
        for tap in self.vllm_toy_session._discovery.decoder:
            self.planted.enter_context(mock.patch.object(tap, "_reader", None))

    def watch_transfers(self):
        self.transfers = self.planted.enter_context(Transfers())

    def take_transfers(self):
        return sorted(self.transfers.files)

    def unplant(self):
        self.planted.close()
