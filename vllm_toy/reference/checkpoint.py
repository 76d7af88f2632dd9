"""A checkpoint's configuration, model class, tokenizer and files, as transformers reads them."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from vllm_toy.errors import InputError
from vllm_toy.reference.images import ImageReader, ProcessorReader
from vllm_toy.reference.mistral.params import config_from_params
from vllm_toy.reference.overrides import apply_overrides, fix_longrope
from vllm_toy.reference.quantisation import quantisation_of
from vllm_toy.reference.quirks import quirks_of
from vllm_toy.reference.repository import Repository, read_json
from vllm_toy.reference.source import NoReference, Source, first_line
from vllm_toy.reference.stored import paths_behind, with_indexes

_WEIGHTS = with_indexes("model.safetensors", "pytorch_model.bin")
_MISTRAL_WEIGHTS = with_indexes("consolidated.safetensors")


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._repository = self._at(source.model, source.revision)
        self._config_repository = self._at(source.config_path or source.model, source.revision)
        self._own_classes: Mapping[str, str] = {}  # Remote code, by transformers' Auto classes.

        params = self._params_to_follow()
        self.is_mistral_format = params is not None
        self.config = config_from_params(read_json(params)) if params else self._read_config()
        try:
            apply_overrides(self.config, source.overrides)
        except Exception as error:  # Each field has its own validator.
            raise InputError(f"transformers refuses --hf-overrides: {_one_line(error)}") from None
        fix_longrope(self.config.get_text_config(), source.max_model_len)
        self.quantisation = quantisation_of(self.config)

    @property
    def has_tower(self) -> bool:
        return getattr(self.config, "vision_config", None) is not None

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        source = self.source
        revision = source.tokenizer_revision or source.revision
        repository = self._at(source.tokenizer or source.model, revision)
        if self._has_mistral_inputs:
            from vllm_toy.reference.mistral.inputs import load_tokenizer  # A slow import.

            tokenizer = load_tokenizer(repository)
            if tokenizer is not None:
                return tokenizer
        return self._load(transformers.AutoTokenizer, repository, "tokenizer")

    @functools.cached_property
    def image_reader(self) -> ImageReader | None:
        if not self.has_tower:
            return None
        if not self._has_mistral_inputs:
            processor = self._load(transformers.AutoProcessor, self._repository, "processor")
            return ProcessorReader(processor, self.source.processor_options)
        from vllm_toy.reference.mistral.inputs import reader_of

        return reader_of(self.tokenizer)

    def new_model(self, **options: object) -> PreTrainedModel:
        """Its weights are not loaded."""
        builder = transformers.AutoModelForCausalLM
        if self.has_tower:
            builder = transformers.AutoModelForImageTextToText
        if builder.__name__ in self._own_classes:
            return self._own_class(builder.__name__)._from_config(self.config, **options)
        return builder.from_config(self.config, trust_remote_code=False, **options)

    def weight_paths(self) -> list[Path]:
        names = _MISTRAL_WEIGHTS if self.is_mistral_format else _WEIGHTS
        found = self._repository.find(*names)
        if found is not None:
            return paths_behind(found, self._repository)
        # vLLM also takes files of other names, without an index.
        config = self._repository.find("params.json", "config.json")
        pattern = "consolidated*.safetensors" if self.is_mistral_format else "*.safetensors"
        paths = [] if config is None else sorted(config.parent.glob(pattern))
        if not paths:
            raise NoReference(f"we find no weights that we can read, such as {names[0]}")
        return paths

    @property
    def _has_mistral_inputs(self) -> bool:
        return self.is_mistral_format or self.source.has_mistral_images

    def _at(self, name: str, revision: str | None) -> Repository:
        return Repository(name, revision, self.source.download_dir)

    def _params_to_follow(self) -> Path | None:
        """Given both formats we take transformers', which needs no mapping of ours."""
        params = self._config_repository.find("params.json")
        if params is None or self._config_repository.find("config.json") is None:
            return params
        return None if self._repository.find(*_WEIGHTS) else params

    def _load(self, loader: Any, repository: Repository, what: str) -> Any:
        try:
            return loader.from_pretrained(
                repository.name,
                trust_remote_code=self.source.trust_remote_code,
                **repository.keywords,
            )
        except Exception as error:  # Each tokenizer library has its own errors.
            raise NoReference(f"transformers cannot load its {what}: {first_line(error)}") from None

    def _own_class(self, auto_class: str) -> Any:
        repository = self._config_repository
        return get_class_from_dynamic_module(
            self._own_classes[auto_class],
            repository.name,
            code_revision=self.source.code_revision,
            **repository.keywords,
        )

    def _read_config(self) -> PreTrainedConfig:
        source = self.source
        repository = self._config_repository
        try:
            stored, _ = PreTrainedConfig.get_config_dict(repository.name, **repository.keywords)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot read {repository.name}: {first_line(error)}") from None
        if not stored:
            raise InputError(f"{repository.name} has neither config.json nor params.json")

        stated = {**stored, **source.overrides}
        model_type = stated.get("model_type")
        if "layer_types" in stated:
            model_type = quirks_of(model_type).type_with_layer_types or model_type
        if _needs_own_code(stated):
            if not source.trust_remote_code:
                raise InputError(
                    f"{source.model} runs code of its own; read it, and allow it with "
                    "--trust-remote-code"
                )
            self._own_classes = stated["auto_map"]
        if model_type not in CONFIG_MAPPING_NAMES and "AutoConfig" not in self._own_classes:
            version = transformers.__version__
            raise NoReference(f"transformers {version} has no {model_type!r} model")
        try:
            if "AutoConfig" in self._own_classes:
                return self._own_class("AutoConfig").from_dict(stored)
            # Not through AutoConfig, where vLLM registers classes of its own.
            return getattr(transformers, CONFIG_MAPPING_NAMES[model_type]).from_dict(stored)
        except Exception as error:  # Remote code and validators raise anything.
            raise NoReference(f"transformers refuses its config: {_one_line(error)}") from None


def _needs_own_code(config: Mapping[str, Any]) -> bool:
    """Many checkpoints still name their code though transformers has since taken the model in."""
    architectures = config.get("architectures") or ()
    is_built_in = config.get("model_type") in CONFIG_MAPPING_NAMES
    is_built_in = is_built_in and all(hasattr(transformers, name) for name in architectures)
    return bool(config.get("auto_map")) and not is_built_in


def _one_line(error: Exception) -> str:
    """A validator names the field on one line, and the reason on the next."""
    return " ".join(str(error).split())
