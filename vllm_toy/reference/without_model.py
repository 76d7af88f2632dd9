"""Opens a checkpoint that has no reference, for its tokenizer and the sizes that requests need."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from vllm_toy.reference.checkpoint import Checkpoint, read_json
from vllm_toy.reference.media import MediaReader
from vllm_toy.reference.source import NoReference

# Where multimodal families keep their language model's settings.
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "chat_template.json")
_NAMES = ("model_type", "architectures")


class CheckpointWithoutModel(Checkpoint):
    """A checkpoint from which no model is built, so transformers need not know its type.

    If it does not, `config` has only the names, flags and whole numbers of the language model.
    """

    def _read_config(self) -> PreTrainedConfig:
        try:
            return super()._read_config()
        except NoReference:
            path = self.config_repository.find("config.json", "params.json")
            if path is None:
                raise
        config = _plain_config(read_json(path))
        if not hasattr(config, "vocab_size"):
            config.vocab_size = getattr(config, "padded_vocab_size", None) or len(self.tokenizer)
        return config

    def _read_quantisation(self) -> None:
        return None

    @functools.cached_property
    def media_reader(self) -> MediaReader | None:
        """None also if transformers has no processor for it. Then no request has media."""
        try:
            return super().media_reader
        except NoReference:
            return None

    @functools.cached_property
    def why_no_processor(self) -> str | None:
        if self.media_reader is not None or self.repository.find(*_PROCESSOR_FILES) is None:
            return None
        return "transformers has no processor for this model's media"


def _plain_config(stored: Mapping[str, Any]) -> PreTrainedConfig:
    fields = dict(stored)
    for name in _NESTED:
        if isinstance(fields.get(name), dict):
            fields |= fields[name]
    if fields.get("use_sliding_window") is False:
        fields.pop("sliding_window", None)
    config = PreTrainedConfig()
    for name, value in fields.items():
        if isinstance(value, int) or name in _NAMES:
            # Some names are transformers' own properties, and each has its own validator.
            with contextlib.suppress(Exception):
                setattr(config, name, stored.get(name, value) if name in _NAMES else value)
    return config
