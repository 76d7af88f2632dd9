"""One picture, video or sound of a request: what it should become, and why it did not."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import ExifTags
from PIL.Image import Transpose

from vllm_toy.oracle.finding import Explanation
from vllm_toy.oracle.media import (
    RESAMPLED,
    RESIZED,
    SAME_SAMPLES,
    Comparison,
    Tensors,
    Tolerance,
    by_channel,
    compare,
    fit_channels,
)
from vllm_toy.reference import decoding
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.media import ProcessorReader, audio_processor_of
from vllm_toy.reference.media_files import Media
from vllm_toy.reference.source import NoReference
from vllm_toy.trace.media import RecordedMedia
from vllm_toy.verification.exchange import Answer

_NOUNS = {"image": "picture", "video": "video", "audio": "sound"}
# vLLM's names for tensors that transformers names otherwise.
_NAMES = {"images": "pixel_values"}
_AS_BYTES = {"do_rescale": False, "do_normalize": False}
_SCOPES = {"image": "images_kwargs", "video": "videos_kwargs"}
_BACKGROUNDS = {"black": (0, 0, 0), "white": (255, 255, 255)}
_SAME_CONTENTS = 0.9  # The correlation above which two tensors show the same thing.
_MAX_SHOWN = 6


@dataclass(frozen=True, eq=False)
class Item:
    """A file that was sent, and what the worker got for it."""

    checkpoint: Checkpoint
    answer: Answer
    media: Media
    index: int  # Among the request's items of its modality.
    recorded: RecordedMedia | None

    def __str__(self) -> str:
        return f"{_NOUNS[self.media.modality]} {self.index + 1} of {self.answer.request.name!r}"

    @property
    def key(self) -> str | None:
        return None if self.recorded is None else self.recorded.identifier

    @property
    def is_raw(self) -> bool:
        return self.recorded is not None and self.recorded.is_raw

    def processed(self, as_bytes: bool = False) -> Tensors:
        """What transformers makes of it alone. `as_bytes` leaves out rescaling and normalising."""
        reader, request = self.checkpoint.media_reader, self.answer.request
        if reader is None:
            raise NoReference("it has no tower in transformers")
        options: dict[str, Any] = dict(request.processor_options)
        if as_bytes:
            scope = _SCOPES[self.media.modality]
            nested: Any = options.get(scope, self.checkpoint.source.processor_options.get(scope))
            options |= _AS_BYTES if nested is None else {scope: nested | _AS_BYTES}
        prompt = reader.question("?", [self.media])
        inputs = reader.inputs(prompt, [self.media], options, request.media_options)
        return {name: x for name, x in inputs.items() if not name.endswith("_ids")}

    @property
    def expected(self) -> Tensors:
        """What the worker should get. It is not kept, since a video's can take gigabytes."""
        return self.processed(as_bytes=self.is_raw)

    @property
    def found(self) -> Tensors:
        tensors = {} if self.recorded is None else self.recorded.tensors
        return {_NAMES.get(name, name): x for name, x in tensors.items()}

    @property
    def tolerance(self) -> Tolerance:
        reader = self.checkpoint.media_reader
        if self.media.modality != "audio" or not isinstance(reader, ProcessorReader):
            return RESIZED
        rate = audio_processor_of(reader.processor).sampling_rate
        return SAME_SAMPLES if decoding.sound_of(self.media).rate == rate else RESAMPLED

    @functools.cached_property
    def comparison(self) -> Comparison:
        return compare(self.found, self.expected, self.tolerance)

    def is_like(self, other: "Item") -> bool:
        """Whether a cache may give one for the other."""
        if self._given == other._given:
            return True
        return compare(self.expected, other.expected, self.tolerance).matches

    @property
    def _given(self) -> object:
        request = self.answer.request
        return self.media, request.processor_options, request.media_options

    def looks_like(self, other: "Item") -> bool:
        """Whether the worker got for this item what it should get for the other."""
        try:
            return compare(self.found, other.expected, self.tolerance).matches
        except NoReference:
            return False


def find_mistake(item: Item, others: Sequence[Item]) -> Explanation | None:
    """Look for another item, or a mistake in reading this one, that gives the engine's tensors."""
    for other in others:
        if other.media.modality != item.media.modality or other is item:
            continue
        if item.looks_like(other):
            if other.answer is item.answer:
                return Explanation("media_order", f"Cause: {item} has the tensors of {other}.")
            if item.key == other.key or item.media != other.media:
                return Explanation("stale_cache", f"Cause: {item} has the tensors of {other}.")
    for cause, words, mistaken in _mistakes(item):
        if item.looks_like(mistaken):
            return Explanation(cause, f"Cause: {item} {words}.")
    return None


def _mistakes(item: Item) -> Iterator[tuple[str, str, Item]]:
    """Yield causes, each with its words and the item that a faulty engine would have processed."""
    request = item.answer.request
    for name, flag in (("processor_options", "mm_processor"), ("media_options", "media_io")):
        if getattr(request, name):
            without: dict[str, Any] = {name: {}}
            plain = replace(item.answer, request=replace(request, **without))
            words = f"was processed without the request's {flag}_kwargs"
            yield "options_ignored", words, replace(item, answer=plain)
    if item.media.modality != "image":
        return
    stored = item.media.open_image()
    options = decoding.merged(item.checkpoint.source.media_options, request.media_options)
    displayed = decoding.picture_of(item.media, options)
    variants = []
    if stored.has_transparency_data:
        for colour, background in _BACKGROUNDS.items():
            words = f"lies on {colour} where it is transparent"
            variants.append(("background", words, decoding.as_displayed(stored, background)))
        opaque = decoding.as_displayed(stored.convert("RGBA").convert("RGB"))
        variants.append(("background", "lost its transparency, and got no background", opaque))
    is_tagged = stored.getexif().get(ExifTags.Base.Orientation, 1) != 1
    words = "is not turned as its EXIF tag says" if is_tagged else "is turned or mirrored"
    variants += [("orientation", words, displayed.transpose(way)) for way in Transpose]
    for cause, words, image in variants:
        yield cause, words, replace(item, media=Media.from_image(image))


def explain_values(item: Item) -> Explanation | None:
    """Say how an item's tensors differ. None if they may only be in a layout of vLLM's own."""
    difference = min(item.comparison.wrong, key=lambda each: each.is_signal, default=None)
    if difference is None:
        return None
    name, found, expected = difference.name, difference.found, difference.expected
    if not difference.is_signal:
        cause = "media_timing" if item.found[name].is_floating_point() else "media_size"
        ours, theirs = (_shown(x) for x in (found, expected))
        return Explanation(cause, f"The {name} of {item} is {ours}, and in transformers {theirs}.")
    if not found.isfinite().all():
        return Explanation("non_finite", f"The {name} of {item} hold NaN or infinity.")
    if (found == found.flatten()[0]).all():
        return Explanation("zeros", f"Cause: {item} is blank.")

    def fits(candidate: torch.Tensor) -> bool:
        return compare(
            {name: candidate.reshape(found.shape)}, {name: expected}, item.tolerance
        ).matches

    channels, right = by_channel(found), by_channel(expected)
    if item.media.modality != "audio" and channels is not None and right is not None:
        for cause, words, source in (
            ("normalisation", "is rescaled or normalised by other numbers", channels),
            ("channel_order", "has red and blue exchanged", channels.flip(1)),
        ):
            gain, offset = fit_channels(source, right)
            if fits(source * gain + offset):
                return Explanation(cause, f"Cause: {item} {words}.")
    size = f"The {name} of {item} have a relative error of {difference.relative_error:.2g}."
    correlation = torch.corrcoef(torch.stack([found.flatten(), expected.flatten()]))[0, 1]
    if item.media.modality == "image" and correlation > _SAME_CONTENTS:
        return Explanation("resizing", f"{size} Possible cause: it was resized by another filter.")
    return Explanation("unexplained", f"{size} No known fault matches.")


def _shown(x: torch.Tensor) -> str:
    if x.numel() > _MAX_SHOWN:
        return f"{x.numel():,} numbers whose sum is {float(x.sum()):g}"
    return f"[{', '.join(f'{value:g}' for value in x.flatten().tolist())}]"
