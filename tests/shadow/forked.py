"""Shadowed engines whose reference is forked, so that it does not import transformers again."""

import contextlib
import os
import traceback
from multiprocessing.connection import Connection

import psutil
import pytest
import torch

from scripts.benchmarks.whole_model.planting import PLANTER
from tests.support.in_process import in_process
from vllm_toy.shadow.model import process


class Forked(psutil.Process):
    """Stands in for `psutil.Popen`."""

    def __init__(self, command, pass_fds, **options):
        pid = os.fork()
        if pid == 0:
            try:
                torch.set_num_threads(1)
                process._serve(Connection(pass_fds[0]))
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        super().__init__(pid)

    def poll(self):
        return None if self.is_running() and self.status() != psutil.STATUS_ZOMBIE else 0


@contextlib.contextmanager
def shadowed(folder, trace, shadow=None, **options):
    settings = {"replace": False, "shadow": trace, "shadow_model": True, "shadow_requests": 100}
    options = {"dtype": "bfloat16", "worker_extension_cls": PLANTER, "block_size": 16} | options
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(psutil, "Popen", Forked)
        with in_process(folder, toy=settings | (shadow or {}), **options) as llm:
            yield llm
