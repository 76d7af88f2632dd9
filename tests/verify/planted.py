"""Faults that a command's engine is started with, through --worker-extension-cls."""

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
