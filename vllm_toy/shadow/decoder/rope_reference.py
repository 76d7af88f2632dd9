"""What a layer's RoPE should be, by the model's configuration and the scheduler's positions."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.integration.requests import RequestState, Segment
from vllm_toy.oracle.keywords import parse_keywords
from vllm_toy.oracle.rope import families
from vllm_toy.oracle.rope.config import Fields, keywords_in, text_fields
from vllm_toy.oracle.rope.exact import rotation_of
from vllm_toy.oracle.rope.spec import RopeSpec, as_positions

# "transformer" is Mistral's own format, whose weights vLLM reorders into halves as it loads them.
# It does the same to Llama 4's, but not on its Transformers back end.
_KNOWN_PAIRING = (families.PAIRS_HALVES | families.PAIRS_ADJACENT | {"transformer"}) - {"llama4"}


class RopeReference:
    def __init__(self, config: object, depth: int, head_size: int, max_model_len: int) -> None:
        """`config` is the text model's. Raises `InputError` if it does not settle this layer."""
        fields: Fields = text_fields(config)
        self._spec = parse_keywords(RopeSpec, keywords_in(fields, depth, head_size))
        rotation_of(replace(self._spec, positions=(0,), seq_len=max_model_len), 1, head_size)
        self._family = families.family_of(getattr(config, "model_type", None))
        states_pairing = self._family == "deepseek_v3" and "rope_interleave" in fields
        self.knows_pairing = states_pairing or self._family in _KNOWN_PAIRING
        self._max_model_len = max_model_len
        self._dynamic_length = 1

    def begin_step(self, segments: Iterable[Segment]) -> None:
        """Dynamic NTK keeps the table of the longest sequence, until a step has only short ones."""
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
        """transformers adapts to the sequence. An engine may fix one table, to keep its cache."""
        if self._spec.scaling == "longrope":
            return [self._max_model_len, max(segment.end, segment.request.prompt_length)]
        if self._spec.scaling == "dynamic":
            return [self._dynamic_length, self._max_model_len]
        return [None]

    def _positions(self, request: RequestState, tokens: range) -> Tensor | None:
        indices = torch.arange(tokens.start, tokens.stop)
        if self._spec.mrope_section is None or not request.placeholders:
            return indices
        if self._family not in families.PLACES_IMAGES_AS_QWEN:
            return None
        return _mrope_positions(request, indices)


def _mrope_positions(request: RequestState, indices: Tensor) -> Tensor | None:
    """`[3, N]`. An image's tokens stand on a grid, and text goes on after its longer side."""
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
