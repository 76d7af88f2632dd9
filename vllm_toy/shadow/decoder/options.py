"""Which scale, window and softcap are right for each of an engine's decoder layers."""

import functools
import math
from typing import NamedTuple

from vllm_toy.errors import ToyError
from vllm_toy.integration.checkpoint_facts import source_of
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.oracle.attention.layer_options import (
    AttentionOptions,
    CheckpointOptions,
    layer_key,
    read_options,
)
from vllm_toy.reference.refusal import OwnError

# vLLM takes these families to have been trained with one key more than transformers shows them.
_WIDER_WINDOWS = ("cohere2", "cohere2_moe")

_FROM_THE_ENGINE = (
    "its scale, window and softcap come from the engine, so a wrong one would pass: {}"
)
_NOT_FOUND = "no plain causal attention was found in transformers' layer"
_EITHER_WINDOW = "{} and transformers applies {}; either passes"


class ExpectedOptions(NamedTuple):
    right: list[AttentionOptions]  # They differ only in their windows. The likeliest is first.
    notes: list[str]


class OptionsMismatch(NamedTuple):
    """How the options that an engine built a layer with differ from the right ones."""

    causes: tuple[str, ...]
    words: str

    @classmethod
    def between(cls, built: AttentionOptions, right: AttentionOptions) -> "OptionsMismatch | None":
        causes = {}
        if built.window != right.window:
            causes["window"] = _window_cause(built.window, right.window)
        if not _is_close(built.softcap, right.softcap):
            causes["softcap"] = "softcap_dropped" if built.softcap is None else "softcap_wrong"
        if not _is_close(built.scale, right.scale):
            causes["scale"] = "scale"
        if not causes:
            return None
        used, wanted = (
            " and ".join(_phrase(name, getattr(options, name)) for name in causes)
            for options in (built, right)
        )
        words = f"the engine built this layer with {used}, where transformers applies {wanted}"
        return cls(tuple(causes.values()), words)


def _is_close(built: float | None, right: float | None) -> bool:
    """Either side may have worked its number out in float32."""
    return math.isclose(built or 0.0, right or 0.0, rel_tol=1e-6)


def _window_cause(built: int | None, right: int | None) -> str:
    if built is None:
        return "window_dropped"
    return "window_off_by_one" if right in (built - 1, built + 1) else "wrong_keys"


def _phrase(name: str, value: float | None) -> str:
    return f"no {name}" if value is None else f"a {name} of {value:.7g}"


class OptionsReader:
    """Asks transformers once, when the first layer needs it."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self.errors: list[OwnError] = []

    @functools.cached_property
    def _stated(self) -> CheckpointOptions | str:
        """The reason, if transformers cannot say. vLLM alters its own copy of the configuration."""
        config = self._config
        try:
            return read_options(source_of(config.model_config, config.load_config.download_dir))
        except ToyError as error:
            if isinstance(error, OwnError):
                self.errors.append(error)
            return str(error)

    def of(self, path: str, built: AttentionOptions) -> ExpectedOptions:
        stated = self._stated
        if isinstance(stated, str):
            return ExpectedOptions([built], [_FROM_THE_ENGINE.format(stated)])
        applied = stated.layers.get(layer_key(path))
        if applied is None:
            return ExpectedOptions([built], [_FROM_THE_ENGINE.format(_NOT_FOUND)])

        options = applied.options
        if not self._config.model_config.using_transformers_backend():
            # vLLM's own models leave all of the scale to the kernel.
            options = options._replace(scale=options.scale * applied.query_scale)
        right = [options]
        notes = []
        other = self._other_window(stated.model_type, options.window)
        if other is not None:
            window, reason = other
            right.insert(0 if window == built.window else 1, options._replace(window=window))
            notes.append(_EITHER_WINDOW.format(reason, _phrase("window", options.window)))
        mismatch = OptionsMismatch.between(built, right[0])
        if mismatch is not None:
            notes.append(f"{mismatch.words}; checks follow transformers")
        return ExpectedOptions(right, notes)

    def _other_window(self, model_type: str, window: int | None) -> tuple[int | None, str] | None:
        """The window that vLLM applies on purpose in place of transformers', and why."""
        if window is None:
            return None
        if self._config.model_config.disable_sliding_window:
            return None, "--disable-sliding-window asks for no window,"
        if model_type in _WIDER_WINDOWS:
            return window + 1, f"vLLM gives this family a window of {window + 1} on purpose,"
        return None
