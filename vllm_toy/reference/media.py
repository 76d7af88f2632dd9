"""Turns pictures, video and sound, with their prompt, into the inputs of transformers' model.

Importing this module needs only Pillow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from PIL.Image import Image

from vllm_toy.reference import decoding
from vllm_toy.reference.decoding import MediaOptions, Options, Sound, Video
from vllm_toy.reference.media_files import Media
from vllm_toy.reference.source import NoReference, first_line

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import ProcessorMixin

Prompt = str | tuple[int, ...]  # Text, or token ids.

_NOT_FOR_THE_MODEL = ("attention_mask", "labels")


class MediaReader(Protocol):
    """A checkpoint's way to place media in a prompt and to make tensors of them."""

    @property
    def modalities(self) -> frozenset[str]: ...

    def question(self, text: str, media: Sequence[Media]) -> Prompt:
        """A prompt about these media, in the form that an engine takes for this model."""

    def inputs(
        self,
        prompt: Prompt,
        media: Sequence[Media],
        options: Options | None = None,
        media_options: MediaOptions | None = None,
    ) -> dict[str, "Tensor"]:
        """The model's arguments. `input_ids` is `[1, tokens]`, with each item's placeholders.

        Both kinds of options are a request's own, and take precedence over the engine's.
        """


@dataclass(frozen=True)
class ProcessorReader:
    """A `MediaReader` on one of transformers' processors."""

    processor: "ProcessorMixin"
    modalities: frozenset[str]
    options: Options  # As --mm-processor-kwargs.
    media_options: MediaOptions

    def question(self, text: str, media: Sequence[Media]) -> str:
        if self.processor.chat_template is None:
            marks = "".join(str(getattr(self.processor, f"{x.modality}_token")) for x in media)
            return text if self._places_images(text, media) else marks + text
        content: list[dict[str, str]] = [{"type": item.modality} for item in media]
        content.append({"type": "text", "text": text})
        return self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )

    def decoded(
        self, item: Media, media_options: MediaOptions | None = None
    ) -> Image | Video | Sound:
        options = decoding.merged(self.media_options, media_options)
        if item.modality not in self.modalities:
            raise NoReference(f"transformers' processor of this model reads no {item.modality}")
        if item.modality == "image":
            return decoding.picture_of(item, options)
        if item.modality == "video":
            return decoding.video_of(item, options, self.processor.video_processor)
        return decoding.sound_of(item)

    def inputs(
        self,
        prompt: Prompt,
        media: Sequence[Media],
        options: Options | None = None,
        media_options: MediaOptions | None = None,
    ) -> dict[str, "Tensor"]:
        from torch import Tensor

        text = prompt if isinstance(prompt, str) else self.processor.tokenizer.decode(prompt)
        decoded = [self.decoded(item, media_options) for item in media]
        keywords = _with_media(self.processor, decoded, {**self.options, **(options or {})})
        try:
            processed = self.processor(text=[text], return_tensors="pt", **keywords)
        except Exception as error:  # Each processor has its own errors.
            why = f"transformers cannot process the media: {first_line(error)}"
            raise NoReference(why) from None
        return {
            name: x
            for name, x in processed.items()
            if isinstance(x, Tensor) and name not in _NOT_FOR_THE_MODEL
        }

    def _places_images(self, text: str, media: Sequence[Media]) -> bool:
        """Whether the processor adds image tokens to a text that has none, as PaliGemma's does."""
        if any(item.modality != "image" for item in media):
            return False
        try:
            token_ids = self.inputs(text, media)["input_ids"]
        except NoReference:  # Most refuse such a text.
            return False
        marker = self.processor.tokenizer.convert_tokens_to_ids(str(self.processor.image_token))
        return bool((token_ids == marker).any())


def audio_processor_of(processor: "ProcessorMixin") -> Any:
    """The part of a processor that makes features of sound, or None."""
    return getattr(processor, "feature_extractor", getattr(processor, "audio_processor", None))


def _with_media(
    processor: "ProcessorMixin", decoded: Sequence[Image | Video | Sound], options: Options
) -> dict[str, Any]:
    """A processor's keyword arguments: the media by their kind, and `options`."""
    keywords = dict(options)
    if images := [x for x in decoded if isinstance(x, Image)]:
        keywords["images"] = [images]
    if videos := [x for x in decoded if isinstance(x, Video)]:
        keywords["videos"] = [[x.frames for x in videos]]
        # transformers ignores flat options for a modality that has nested ones.
        nested = keywords.get("videos_kwargs")
        scope = keywords if nested is None else dict(nested)
        scope["video_metadata"] = [[x.metadata for x in videos]]
        if any(len(x.frames) < x.metadata.total_num_frames for x in videos):
            scope.setdefault("do_sample_frames", False)  # They have been picked already.
        if nested is not None:
            keywords["videos_kwargs"] = scope
    if sounds := [x for x in decoded if isinstance(x, Sound)]:
        rate = audio_processor_of(processor).sampling_rate
        keywords["audio"] = [x.at_rate(rate) for x in sounds]
        if "audio_kwargs" not in keywords:
            keywords["sampling_rate"] = rate
    return keywords
