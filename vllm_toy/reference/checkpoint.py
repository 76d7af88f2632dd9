"""Reads a checkpoint for transformers: its configuration, model class, tokenizer and weights."""

import copy
import functools
import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.utils import cached_file

from vllm_toy.errors import InputError
from vllm_toy.reference import mistral
from vllm_toy.reference.media import MediaReader, ProcessorReader, audio_processor_of
from vllm_toy.reference.media_files import MODALITIES
from vllm_toy.reference.quantisation import (
    Quantisation,
    dequantise,
    input_limit,
    quantisation_of,
    unpacked_name,
)
from vllm_toy.reference.quirks import quirks_of
from vllm_toy.reference.source import NoReference, Source, first_line

_INDEX = ".index.json"
_WEIGHTS = [x + end for x in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX)]
_MISTRAL_WEIGHTS = ["consolidated.safetensors", f"consolidated.safetensors{_INDEX}"]
# A file is opened anew after this many bytes. What was read stays resident while it is open.
_BYTES_PER_OPENING = 2**23
_ROPE_NAMES = ("rope_scaling", "rope_parameters")  # The first is transformers 4's.


class Checkpoint:
    """A model's files. The configuration is read at once, and all else when it is first used."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.repository = self._at(source.model, source.revision)
        self.config_repository = self._at(source.config_path or source.model, source.revision)
        self._own_classes: Mapping[str, str] = {}  # Remote code, by transformers' Auto classes.

        self._params = self._params_to_follow()
        self.is_mistral_format = self._params is not None
        self.config = self._read_config()
        try:
            _apply_overrides(self.config, source.overrides)
        except Exception as error:  # Each field has its own validator.
            raise InputError(f"transformers refuses --hf-overrides: {_one_line(error)}") from None
        _fix_longrope(self.config.get_text_config(), source.max_model_len)
        self.quantisation = self._read_quantisation()

    def get(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """Read one of `weight_names`: in its stored dtype, or in float32 if it was quantised."""
        stored_name = self._stored_names[name]
        weight = dequantise(self.files, stored_name, self.quantisation, device)
        if self.is_mistral_format:
            return mistral.reordered(stored_name, weight, self.config)
        return weight

    def weight_names(self) -> list[str]:
        """The tensors' names in transformers' format. The first call finds and opens the files."""
        return list(self._stored_names)

    def input_limit(self, name: str) -> float | None:
        """The size at which the float8 inputs of a weight saturate, if their scale is fixed."""
        return input_limit(self.files, self._stored_names[name])

    def new_model(self, **options: object) -> PreTrainedModel:
        """Build transformers' model without loading its weights."""
        builder = transformers.AutoModelForCausalLM
        if self.has_vision_tower:
            builder = transformers.AutoModelForImageTextToText
        elif self.has_audio_tower and not self._own_classes:
            # No one Auto class has all the models that hear.
            model_class = getattr(transformers, self.config.architectures[0])
            return model_class._from_config(self.config, **options)
        if builder.__name__ in self._own_classes:
            return self._own_class(builder.__name__)._from_config(self.config, **options)
        return builder.from_config(self.config, trust_remote_code=False, **options)

    @property
    def has_vision_tower(self) -> bool:
        return getattr(self.config, "vision_config", None) is not None

    @property
    def has_audio_tower(self) -> bool:
        towers = (getattr(self.config, name, None) for name in ("audio_config", "encoder_config"))
        return "audio" in self.placeholder_ids and any(x is not None for x in towers)

    @property
    def placeholder_ids(self) -> dict[str, int]:
        """The token that holds the place of each of a tower's results in a prompt."""
        ids = {x: getattr(self.config, f"{x}_token_id", None) for x in MODALITIES}
        return {modality: x for modality, x in ids.items() if x is not None}

    @property
    def modalities(self) -> frozenset[str]:
        """The media that transformers can give this model."""
        return frozenset() if self.media_reader is None else self.media_reader.modalities

    @property
    def why_no_processor(self) -> str | None:
        """Why the processor that the model has is not used. Here its failure is an error."""
        return None

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        source = self.source
        revision = source.tokenizer_revision or source.revision
        repository = self._at(source.tokenizer or source.model, revision)
        if self._has_mistral_inputs:
            path = repository.find(*mistral.tokenizer_files())
            if path is not None:
                return mistral.load_tokenizer(path)
        return self._load(transformers.AutoTokenizer, repository, "tokenizer")

    @functools.cached_property
    def media_reader(self) -> MediaReader | None:
        if not self.has_vision_tower and not self.has_audio_tower:
            return None
        source = self.source
        if self._has_mistral_inputs:
            return mistral.MistralReader.of(self.tokenizer, source.media_options)
        processor = self._load(transformers.AutoProcessor, self.repository, "processor")
        reads = {
            "image": self.has_vision_tower,
            "video": self.has_vision_tower and hasattr(processor, "video_processor"),
            "audio": self.has_audio_tower and audio_processor_of(processor) is not None,
        }
        modalities = frozenset(modality for modality, is_read in reads.items() if is_read)
        return ProcessorReader(
            processor, modalities, source.processor_options, source.media_options
        )

    @functools.cached_property
    def files(self) -> "TensorFiles":
        return TensorFiles(self._weight_paths())

    @functools.cached_property
    def _stored_names(self) -> dict[str, str]:
        """By each tensor's name in transformers' format, the name to give `dequantise`."""
        names = map(unpacked_name, self.files)
        if self.is_mistral_format:
            return {mistral.renamed(name, self.config): name for name in names}
        return {name: name for name in names}

    def _weight_paths(self) -> list[Path]:
        names = _MISTRAL_WEIGHTS if self.is_mistral_format else _WEIGHTS
        found = self.repository.find(*names)
        if found is not None:
            return self.repository.shards(found) if found.name.endswith(_INDEX) else [found]
        # vLLM also takes files of other names, without an index.
        config = self.repository.find("params.json", "config.json")
        pattern = "consolidated*.safetensors" if self.is_mistral_format else "*.safetensors"
        paths = [] if config is None else sorted(config.parent.glob(pattern))
        if not paths:
            raise NoReference(f"we find no weights that we can read, such as {names[0]}")
        return paths

    @property
    def _has_mistral_inputs(self) -> bool:
        return self.is_mistral_format or self.source.has_mistral_images

    def _at(self, name: str, revision: str | None) -> "Repository":
        return Repository(name, revision, self.source.download_dir)

    def _params_to_follow(self) -> Path | None:
        """params.json, unless the checkpoint is in transformers' format too."""
        params = self.config_repository.find("params.json")
        if params is None or self.config_repository.find("config.json") is None:
            return params
        return None if self.repository.find(*_WEIGHTS) else params

    def _load(self, loader: Any, repository: "Repository", what: str) -> Any:
        try:
            return loader.from_pretrained(
                repository.name,
                trust_remote_code=self.source.trust_remote_code,
                **repository.keywords,
            )
        except Exception as error:  # Each tokenizer library has its own errors.
            raise NoReference(f"transformers cannot load its {what}: {first_line(error)}") from None

    def _own_class(self, auto_class: str) -> Any:
        repository = self.config_repository
        return get_class_from_dynamic_module(
            self._own_classes[auto_class],
            repository.name,
            code_revision=self.source.code_revision,
            **repository.keywords,
        )

    def _read_quantisation(self) -> Quantisation | None:
        return quantisation_of(self.config)

    def _read_config(self) -> PreTrainedConfig:
        if self._params is not None:
            return mistral.config_from_params(read_json(self._params))
        source = self.source
        repository = self.config_repository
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


def rope_parameters_of(config: object) -> dict:
    """A configuration's `rope_parameters`, not a copy, or an empty dictionary if it has none."""
    return getattr(config, "rope_parameters", None) or {}


def _apply_overrides(
    config: PreTrainedConfig, overrides: Mapping[str, object], merges: bool = False
) -> None:
    """Apply `--hf-overrides`. A dictionary replaces the old one, but merges in a nested config."""
    rope_before = dict(rope_parameters_of(config))
    for name, value in copy.deepcopy(dict(overrides)).items():
        attribute = "rope_parameters" if name in _ROPE_NAMES and rope_before else name
        present = getattr(config, attribute, None)
        if isinstance(present, PreTrainedConfig) and isinstance(value, Mapping):
            _apply_overrides(present, value, merges=True)
        elif merges and isinstance(present, dict) and isinstance(value, Mapping):
            _merge(present, value)
        else:
            setattr(config, attribute, value)
    if "rope_theta" in rope_before and overrides.keys() & {"rope_theta", *_ROPE_NAMES}:
        # Users give theta and the scaling apart, as checkpoints did before transformers 5.
        rope = {"rope_theta": rope_before["rope_theta"], **(config.rope_parameters or {})}
        if "rope_theta" in overrides:
            rope["rope_theta"] = overrides["rope_theta"]
        config.rope_parameters = rope
        config.standardize_rope_params()


def _merge(present: dict, changes: Mapping[str, object]) -> None:
    for name, value in changes.items():
        if isinstance(present.get(name), dict) and isinstance(value, Mapping):
            _merge(present[name], value)
        else:
            present[name] = value


def _fix_longrope(config: PreTrainedConfig, max_model_len: int | None) -> None:
    """Use LongRoPE's long factors from the first token on, if the engine may ever need them.

    An engine does so because its KV cache cannot follow a change of factors.
    """
    rope = rope_parameters_of(config)
    if rope.get("rope_type") != "longrope" or max_model_len is None:
        return
    if max_model_len > rope["original_max_position_embeddings"]:
        rope["short_factor"] = rope["long_factor"]


def _needs_own_code(config: Mapping[str, Any]) -> bool:
    """Whether a model needs remote code. Many still name theirs, though transformers has them."""
    architectures = config.get("architectures") or ()
    is_built_in = config.get("model_type") in CONFIG_MAPPING_NAMES
    is_built_in = is_built_in and all(hasattr(transformers, name) for name in architectures)
    return bool(config.get("auto_map")) and not is_built_in


def _one_line(error: Exception) -> str:
    """An error's whole message on one line. A validator gives its reason on the second."""
    return " ".join(str(error).split())


@dataclass(frozen=True)
class Repository:
    """A folder, or a repository of the Hugging Face Hub at one revision."""

    name: str
    revision: str | None
    download_dir: str | None

    @property
    def keywords(self) -> dict[str, str | None]:
        """The keyword arguments that point transformers' loaders at this revision."""
        return {"revision": self.revision, "cache_dir": self.download_dir}

    def find(self, *names: str) -> Path | None:
        """The first of these files that exists, downloaded if need be."""
        for name in names:
            try:
                found = cached_file(
                    self.name,
                    name,
                    _raise_exceptions_for_missing_entries=False,
                    _raise_exceptions_for_connection_errors=False,
                    **self.keywords,
                )
            except (OSError, ValueError) as error:
                raise InputError(f"cannot read {self.name}: {first_line(error)}") from None
            if found is not None:
                return Path(found)
        return None

    def shards(self, index: Path) -> list[Path]:
        """The files of weights that an index lists, downloaded if need be."""
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(x, str) for x in files.values()):
            raise InputError(f"cannot read {index}: it has no weight_map of file names")
        paths = []
        for shard in sorted(set(files.values())):
            path = self.find(shard)
            if path is None:
                raise InputError(f"{shard} is missing from {self.name}, whose index lists it")
            paths.append(path)
        return paths


def read_json(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"cannot read {path}: it holds no JSON object")
    return content


class TensorFiles(Mapping[str, Tensor]):
    """The tensors in safetensors or PyTorch files, as stored. Each is memory-mapped on demand."""

    def __init__(self, paths: list[Path]) -> None:
        self._unpickled: dict[Path, dict[str, Tensor]] = {}  # Only the file that was read last.
        self._open: dict[Path, Any] = {}  # Likewise. Opening a file parses its whole header.
        self._bytes_read = 0
        self._paths = {name: path for path in paths for name in self._names_in(path)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __getitem__(self, name: str) -> Tensor:
        path = self._paths[name]
        if path.suffix != ".safetensors":
            return self._unpickle(path)[name]
        if path not in self._open:
            self._open = {path: safetensors.safe_open(path, "pt")}
            self._bytes_read = 0
        tensor = self._open[path].get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _BYTES_PER_OPENING:
            self._open = {}
        return tensor

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        if path not in self._unpickled:
            can_map = zipfile.is_zipfile(path)  # Not what torch wrote before 1.6.
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
            self._unpickled = {path: tensors}
        return self._unpickled[path]

    def _names_in(self, path: Path) -> list[str]:
        try:
            if path.suffix != ".safetensors":
                return list(self._unpickle(path))
            with safetensors.safe_open(path, "pt") as file:
                return file.keys()
        except pickle.UnpicklingError:  # torch's own message advises to run it as code.
            why = "it is damaged, or holds more than tensors"
        except (OSError, EOFError, RuntimeError, safetensors.SafetensorError) as error:
            why = first_line(error)
        raise InputError(f"cannot read the weights in {path}: {why}")
