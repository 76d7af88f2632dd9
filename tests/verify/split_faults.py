"""Faults for single workers of an engine that is split, through --worker-extension-cls."""

import contextlib
import json
import os

import torch

from scripts.benchmarks.whole_model import faults
from vllm_toy.integration.worker import after_loading

EXTENSION = f"{__name__}.SplitFaults"
AT_THE_START = "SPLIT_FAULTS"  # A variable with a JSON list of arguments for `plant`.
_for_good = contextlib.ExitStack()


class SplitFaults:
    def init_worker_extension(self):
        listed = json.loads(os.environ.get(AT_THE_START, "[]"))
        after_loading(self, lambda: [self.plant(*arguments) for arguments in listed])

    @torch.inference_mode()
    def plant(self, fault, path, replica, ranks):
        """`fault` is "handover", or a name in `faults`. `ranks` count through the stages."""
        if replica != self.parallel_config.data_parallel_index or self.rank not in ranks:
            return
        site = faults.Site(self.get_model().get_submodule(path), _for_good, lambda: False)
        if fault == "handover":
            site.wrap(self._pp_transport, "send", _send_too_large)
        else:
            getattr(faults, fault)(site)

    def sees(self, path):
        return os.path.exists(path)


def _send_too_large(send, tensors, group):
    send(tensors | {"residual": 1.2 * tensors["residual"]}, group)
