"""A checkpoint's configuration, tokenizer and processor, as transformers reads them."""

import functools
from collections.abc import Mapping

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from vllm_toy.errors import InputError, ToyError
from vllm_toy.oracle.parts.source import Source


class NoReference(ToyError):
    """The model may be sound, but transformers cannot say what it should compute."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.config = self._read_config()
        _override(self.config, source.overrides)
        _fix_longrope(self.config.get_text_config(), source.max_model_len)

    @property
    def location(self) -> dict[str, str | None]:
        """Keywords for transformers' loaders."""
        return {"revision": self.source.revision, "cache_dir": self.source.download_dir}

    @property
    def has_tower(self) -> bool:
        return getattr(self.config, "vision_config", None) is not None

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._load(transformers.AutoTokenizer, "tokenizer")

    @functools.cached_property
    def processor(self) -> ProcessorMixin | None:
        return self._load(transformers.AutoProcessor, "processor") if self.has_tower else None

    def _load(self, loader: type[transformers.AutoTokenizer], what: str) -> object:
        source = self.source
        try:
            return loader.from_pretrained(
                source.model, trust_remote_code=source.trust_remote_code, **self.location
            )
        except Exception as error:  # Each tokenizer library has its own errors.
            raise NoReference(f"transformers cannot load its {what}: {first_line(error)}") from None

    def _read_config(self) -> PreTrainedConfig:
        source = self.source
        try:
            stored, _ = PreTrainedConfig.get_config_dict(source.model, **self.location)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {source.model}: {first_line(error)}") from None
        if not stored:
            raise NoReference("it has no config.json, which transformers needs")
        model_type = source.overrides.get("model_type", stored.get("model_type"))
        is_built_in = model_type in CONFIG_MAPPING_NAMES
        if not is_built_in and "auto_map" not in stored:
            raise NoReference(
                f"transformers {transformers.__version__} has no {model_type!r} model"
            )
        if not is_built_in and not source.trust_remote_code:
            raise InputError(
                f"{source.model} runs code of its own; read it, and allow it with "
                "--trust-remote-code"
            )
        try:
            if is_built_in:
                # Not through AutoConfig, where vLLM registers classes of its own.
                return getattr(transformers, CONFIG_MAPPING_NAMES[model_type]).from_dict(stored)
            return transformers.AutoConfig.from_pretrained(
                source.model, trust_remote_code=True, **self.location
            )
        except Exception as error:  # Remote code and validators raise anything.
            raise NoReference(f"transformers refuses its config: {first_line(error)}") from None


def _override(config: PreTrainedConfig, overrides: Mapping[str, object]) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    for name, value in overrides.items():
        inner = getattr(config, name, None)
        if isinstance(inner, PreTrainedConfig) and isinstance(value, Mapping):
            _override(inner, value)
        else:
            setattr(config, name, value)
    # Users give theta and the scaling apart, as checkpoints did before transformers 5.
    if "rope_theta" in rope and overrides.keys() & {
        "rope_theta",
        "rope_scaling",
        "rope_parameters",
    }:
        theta = overrides.get("rope_theta", rope["rope_theta"])
        config.rope_parameters = {"rope_theta": theta, **(config.rope_parameters or {})}
        if "rope_theta" in overrides:
            config.rope_parameters["rope_theta"] = theta
        config.standardize_rope_params()


def _fix_longrope(config: PreTrainedConfig, max_model_len: int | None) -> None:
    """A cache cannot follow a change of factors, so an engine that may need the long ones
    uses them from the first token on."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope" or max_model_len is None:
        return
    if max_model_len > rope["original_max_position_embeddings"]:
        rope["short_factor"] = rope["long_factor"]
