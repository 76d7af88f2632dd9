"""Faults that a command's engine is started with, through --worker-extension-cls."""

import ctypes
import time
from unittest import mock


def _scale(owner, gain):
    sound = owner.forward
    mock.patch.object(owner, "forward", lambda *a, **k: sound(*a, **k) * gain).start()


class LargeMlps:
    def init_worker_extension(self):
        from vllm.model_executor.models.qwen3 import Qwen3MLP

        _scale(Qwen3MLP, 1.2)


class LargeLogitsIfCompiled:
    def init_worker_extension(self):
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        if self.vllm_config.compilation_config.mode:
            _scale(LogitsProcessor, 1.3)


class _FailsInTheBatch:
    """Its MLPs are too large if `is_wrong`. It is lost once it has two requests in a step."""

    is_wrong = False

    def init_worker_extension(self):
        if self.is_wrong:
            LargeMlps.init_worker_extension(self)
        sound = type(self).execute_model

        def execute_model(worker, step, *args, **kwargs):
            is_real = not any("warmup" in name for name in step.num_scheduled_tokens)
            if len(step.num_scheduled_tokens) > 1 and is_real:
                worker.get_lost()
            return sound(worker, step, *args, **kwargs)

        mock.patch.object(type(self), "execute_model", execute_model).start()


class Segfaults(_FailsInTheBatch):
    def get_lost(self):
        ctypes.string_at(0)


class Hangs(_FailsInTheBatch):
    def get_lost(self):
        time.sleep(600)


class WrongThenRaises(_FailsInTheBatch):
    is_wrong = True

    def get_lost(self):
        raise RuntimeError("an illegal memory access")


class LargeMlpsOnRankOne:
    def init_worker_extension(self):
        if self.rank == 1:
            LargeMlps.init_worker_extension(self)
