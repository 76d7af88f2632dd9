"""Which checkpoint an engine loaded, in which number formats, and whether it has since changed.

A reference reads the checkpoint's files later than the engine did, so a change on disk would look
like a bug.
"""

import contextlib
import copy
import hashlib
import os
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from vllm_toy.integration import coverage
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.verify_calls import WorkerDescription
from vllm_toy.integration.worker import after_loading, expose
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.quantisation import linear_format, quantisation_of
from vllm_toy.reference.source import Formats, NoReference, Source

NEW_WEIGHTS = "its weights were updated after they were loaded"
# With these, kernels for quantised weights round their inputs too.
_INPUT_SETTINGS = ("VLLM_MARLIN_INPUT_DTYPE", "VLLM_HUMMING_INPUT_QUANT_CONFIG")
# The worker method that answers as `checkpoint_change` does.
CHECKPOINT_CHANGE = "vllm_toy_checkpoint_change"
_CONFIGS = ("config.json", "params.json")
_READ_BY_A_REFERENCE = (
    *_CONFIGS,
    *("*.safetensors", "pytorch_model*.bin", "*.index.json", "*processor_config.json"),
)
_SAMPLED_BLOCKS = 64
_BLOCK_BYTES = 2**14


def _revision(revision: str | None, pins: bool = True) -> str | None:
    """The revision as a plain string. With `pins`, the commit that vLLM loaded, if it knows."""
    if revision is None:
        return None
    return str(getattr(revision, "resolved", revision) if pins else revision)


def source_of(model_config: Any, download_dir: str | None = None) -> Source:
    """Where a reference finds the engine's checkpoint, with the user's overrides."""
    multimodal = model_config.multimodal_config
    overrides = model_config.hf_overrides
    source = Source(
        model=model_config.model,
        # A configuration from another repository has the same branch, but not the same commit.
        revision=_revision(model_config.revision, pins=model_config.hf_config_path is None),
        trust_remote_code=model_config.trust_remote_code,
        max_model_len=model_config.max_model_len,
        processor_options=dict(getattr(multimodal, "mm_processor_kwargs", None) or {}),
        download_dir=download_dir,
        config_path=model_config.hf_config_path,
        tokenizer=None if model_config.tokenizer == model_config.model else model_config.tokenizer,
        tokenizer_revision=_revision(model_config.tokenizer_revision),
        code_revision=_revision(model_config.code_revision, pins=False),
        has_mistral_images="PixtralForConditionalGeneration" in model_config.architectures,
    )
    if callable(overrides):
        before = Checkpoint(source).config
        after = overrides(copy.deepcopy(before))
        overrides = _changes(before.to_dict(), after.to_dict())
    source.overrides.update(overrides or {})
    if source.overrides:
        _require_same_theta(
            Checkpoint(source).config.get_text_config(), model_config.hf_text_config
        )
    return source


def _require_same_theta(asked: Any, running: Any) -> None:
    """Refuse a reference if vLLM dropped an overridden `rope_theta`. No device is to blame.

    vLLM can drop one that stands apart from the scaling.
    """
    ours = (getattr(asked, "rope_parameters", None) or {}).get("rope_theta")
    theirs = (getattr(running, "rope_parameters", None) or {}).get("rope_theta")
    if ours is not None and hasattr(running, "rope_parameters") and ours != theirs:
        raise NoReference(
            f"after --hf-overrides, vLLM's rope_theta is {theirs}, not {ours}; "
            "state it inside rope_parameters"
        )


def _changes(before: Mapping[str, object], after: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in after.items() if before.get(name) != value}


def formats_of(vllm_config: Any, description: WorkerDescription) -> Formats:
    """The engine's number formats. Raises `NoReference` for one that we cannot imitate."""
    model = vllm_config.model_config
    cache = vllm_config.cache_config.cache_dtype
    if cache not in coverage.KNOWN_CACHES:
        raise NoReference(f"its KV cache is {cache}, whose rounding we cannot imitate")
    declared = quantisation_of(model.hf_config)
    kv_cache = coverage.FLOAT8_CACHES.get(cache)
    if declared is not None:
        settings = [name for name in _INPUT_SETTINGS if os.environ.get(name)]
        if getattr(model, "quantization_config", None):
            settings.append("--quantization-config")
        if settings:
            raise NoReference(f"{settings[0]} changes its quantisation, which we cannot imitate")
        if cache == "auto":
            kv_cache = declared.kv_cache
    return Formats(
        dtype=str(model.dtype).removeprefix("torch."),
        kv_cache=kv_cache,
        linear=linear_format(declared, description.quantization),
        rounds_logits=description.rounds_logits,
        uses_tf32=description.uses_tf32,
        masked_token_ids=tuple(getattr(model, "masked_token_ids", None) or ()),
    )


def why_no_reference(vllm_config: Any, has_new_weights: bool) -> str | None:
    """Why the checkpoint cannot say what this engine should compute, if so."""
    model = vllm_config.model_config
    reasons = {
        "its weights are dummies": vllm_config.load_config.load_format == "dummy",
        NEW_WEIGHTS: has_new_weights,
        "it does not generate text": model.runner_type != "generate",
        "it is an encoder-decoder model": model.is_encoder_decoder,
    }
    return coverage.first_reason(reasons)


class _Stamp(NamedTuple):
    written: tuple[int, int, int]  # The inode, the size, and the time of the last write.
    # A copy can restore the time of a write, but not this one. chmod and a new link move it too.
    changed_at: int


Stamps = dict[Path, _Stamp]


def _stamps(folder: Path, patterns: tuple[str, ...]) -> Stamps:
    stamps: Stamps = {}
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in patterns):
                with contextlib.suppress(OSError):
                    stat = path.stat()
                    written = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
                    stamps[path] = _Stamp(written, stat.st_ctime_ns)
    return stamps


def _digest(path: Path, size: int) -> bytes | None:
    """Hash evenly spread blocks of a file, and so all of a small one. None if it is unreadable."""
    digest = hashlib.sha256()
    stride = max(_BLOCK_BYTES, -(-size // _SAMPLED_BLOCKS))
    try:
        with path.open("rb", buffering=0) as file:
            for offset in (*range(0, size, stride), max(0, size - _BLOCK_BYTES)):
                digest.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
    except OSError:
        return None
    return digest.digest()


class _Loaded:
    """The files as the engine found them."""

    def __init__(self, stamps: Stamps) -> None:
        self.stamps = stamps
        self._digests = {path: _digest(path, x.written[1]) for path, x in stamps.items()}

    def differs(self, path: Path, now: _Stamp | None) -> bool:
        before = self.stamps.get(path)
        if now is None or before is None or now.written != before.written:
            return True
        if now != before:
            digest = _digest(path, now.written[1])
            if digest is None or digest != self._digests[path]:
                return True
            self.stamps[path] = now  # So that it is not read again.
        return False


class _Folder:
    """A local checkpoint. Any file that comes, goes or changes counts."""

    def __init__(self, name: str, patterns: tuple[str, ...]) -> None:
        self._path = Path(name).absolute()
        self._patterns = patterns
        self._loaded = _Loaded(_stamps(self._path, patterns))

    def changed(self) -> list[Path]:
        now = _stamps(self._path, self._patterns)
        return [x for x in self._loaded.stamps | now if self._loaded.differs(x, now.get(x))]


class _HubSnapshot:
    """A checkpoint in the Hub's cache. A branch can move, and later downloads only add files."""

    def __init__(self, name: str, config: Any, patterns: tuple[str, ...]) -> None:
        revision = config.model_config.revision
        self._name = name
        self._revision = getattr(revision, "resolved", revision)
        self._cache = config.load_config.download_dir
        self._patterns = patterns
        self._loaded = _Loaded(self._now())

    def _now(self) -> Stamps:
        from huggingface_hub import try_to_load_from_cache

        for file in _CONFIGS:
            with contextlib.suppress(OSError, ValueError):  # The name may be no repository's.
                found = try_to_load_from_cache(self._name, file, self._cache, self._revision)
                if isinstance(found, str):
                    return _stamps(Path(found).parent, self._patterns)
        return {}

    def changed(self) -> list[Path]:
        now = self._now()
        return [x for x in self._loaded.stamps if self._loaded.differs(x, now.get(x))]


def watch_checkpoint(worker: Worker) -> None:
    """Begin to watch the files. Call before the model loads, so that a change meanwhile counts."""
    config = worker.vllm_config
    model = config.model_config
    patterns = _READ_BY_A_REFERENCE + (("*.py",) if model.trust_remote_code else ())
    names = {model.model, model.hf_config_path or model.model}
    on_the_hub = {name for name in names if not os.path.isdir(name)}
    places: list[_Folder | _HubSnapshot] = [_Folder(name, patterns) for name in names - on_the_hub]

    def add_downloads() -> None:
        places.extend(_HubSnapshot(name, config, patterns) for name in on_the_hub)

    def change() -> str | None:
        changed = [path.name for place in places for path in place.changed()]
        if not changed:
            return None
        return f"the checkpoint changed on disk after the engine loaded it ({min(changed)})"

    after_loading(worker, add_downloads)
    expose(worker, CHECKPOINT_CHANGE, change)


def checkpoint_change(worker: Worker) -> str | None:
    """What changed on disk, as words that follow "because". None if nothing did."""
    return getattr(worker, CHECKPOINT_CHANGE)()
