"""What each decoder layer should apply: its scale, window, softcap and RoPE.

The answers come from transformers, the model's configuration and the scheduler's positions, since
the engine may have built the layer wrongly.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import ToyError
from vllm_toy.integration.checkpoint import source_of
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.requests import RequestState, Segment
from vllm_toy.oracle.arguments import parse_keywords
from vllm_toy.oracle.attention.layer_options import (
    AttentionOptions,
    CheckpointOptions,
    layer_key,
    read_options,
)
from vllm_toy.oracle.rope.config import Fields, keywords_in, text_fields
from vllm_toy.oracle.rope.exact import rotation_of
from vllm_toy.oracle.rope.spec import RopeSpec, as_positions
from vllm_toy.reference.quirks import quirks_of
from vllm_toy.reference.source import OwnError

_FROM_THE_ENGINE = (
    "its scale, window and softcap come from the engine, so a wrong one would pass: {}"
)
_NOT_FOUND = "no plain causal attention was found in transformers' layer"
_EITHER_WINDOW = "{} and transformers applies {}; either passes"


class ExpectedOptions(NamedTuple):
    """The options that are right for one layer, and notes for its report."""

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
    """Compare loosely, since either side may have worked its number out in float32."""
    return math.isclose(built or 0.0, right or 0.0, rel_tol=1e-6)


def _window_cause(built: int | None, right: int | None) -> str:
    if built is None:
        return "window_dropped"
    return "window_off_by_one" if right in (built - 1, built + 1) else "wrong_keys"


def _phrase(name: str, value: float | None) -> str:
    return f"no {name}" if value is None else f"a {name} of {value:.7g}"


class OptionsReader:
    """Reads the layers' options from transformers, once, when the first layer needs them."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self.errors: list[OwnError] = []

    @functools.cached_property
    def _stated(self) -> CheckpointOptions | str:
        """What transformers applies, or why it cannot say.

        The checkpoint is read anew, since vLLM alters its own copy of the configuration.
        """
        config = self._config
        try:
            return read_options(source_of(config.model_config, config.load_config.download_dir))
        except ToyError as error:
            if isinstance(error, OwnError):
                self.errors.append(error)
            return str(error)

    def of(self, path: str, built: AttentionOptions) -> ExpectedOptions:
        """The right options for the layer at `path`, which the engine `built` as given."""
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
        if quirks_of(model_type).engine_widens_window:
            return window + 1, f"vLLM gives this family a window of {window + 1} on purpose,"
        return None


class RopeReference:
    """The rotations that are right for one layer."""

    def __init__(self, config: object, depth: int, head_size: int, max_model_len: int) -> None:
        """Read the text model's `config`. Raises `InputError` if that leaves this layer open."""
        fields: Fields = text_fields(config)
        self._spec = parse_keywords(RopeSpec, keywords_in(fields, depth, head_size))
        rotation_of(replace(self._spec, positions=(0,), seq_len=max_model_len), 1, head_size)
        self._quirks = quirks_of(getattr(config, "model_type", None))
        pairing = self._quirks.rope_pairing
        is_known = "rope_interleave" in fields if pairing == "stated" else pairing is not None
        self.knows_pairing = is_known and not self._quirks.engine_may_change_pairing
        self._max_model_len = max_model_len
        self._dynamic_length = 1

    def begin_step(self, segments: Iterable[Segment]) -> None:
        """Follow dynamic NTK, which keeps the longest sequence's table until all are short."""
        if self._spec.scaling == "dynamic":
            longest = max((segment.end for segment in segments), default=self._dynamic_length)
            is_short = longest < self._spec.original_length
            self._dynamic_length = longest if is_short else max(longest, self._dynamic_length)

    def specs(self, segment: Segment, tokens: range) -> list[RopeSpec] | None:
        """Each rotation that is right for these tokens, or None if their positions are unknown."""
        positions = self._positions(segment.request, tokens)
        if positions is None:
            return None
        spec = replace(self._spec, positions=as_positions("positions", positions))
        pairings = [spec.interleaved] if self.knows_pairing else [False, True]
        return [
            replace(spec, seq_len=length, interleaved=interleaved)
            for length in self._lengths(segment)
            for interleaved in pairings
        ]

    def _lengths(self, segment: Segment) -> list[int | None]:
        """The sequence lengths whose tables count as right.

        transformers adapts to the sequence. An engine may fix one table, to keep its cache.
        """
        if self._spec.scaling == "longrope":
            return [self._max_model_len, max(segment.end, segment.request.prompt_length)]
        if self._spec.scaling == "dynamic":
            return [self._dynamic_length, self._max_model_len]
        return [None]

    def _positions(self, request: RequestState, tokens: range) -> Tensor | None:
        indices = torch.arange(tokens.start, tokens.stop)
        if self._spec.mrope_section is None or not request.placeholders:
            return indices
        if not self._quirks.places_images_on_grid:
            return None
        return _mrope_positions(request, indices)


def _mrope_positions(request: RequestState, indices: Tensor) -> Tensor | None:
    """M-RoPE's positions of these tokens, `[3, N]`. None if an image's grid is unknown.

    An image's tokens stand on a grid, and text goes on after its longer side.
    """
    positions = indices.repeat(3, 1)
    saved = 0  # By how much the images so far have put positions behind indices.
    for image in sorted(request.placeholders, key=lambda image: image.offset):
        if image.offset > indices[-1]:
            break
        if image.grid is None:
            return None
        rows, columns = image.grid
        place = indices - image.offset
        on_grid = torch.stack([torch.zeros_like(place), place // columns, place % columns])
        positions = positions.where(place < 0, image.offset - saved + on_grid)
        saved += rows * columns - max(rows, columns)
        positions = positions.where(place < rows * columns, indices - saved)
    return positions
