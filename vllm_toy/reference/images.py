"""Turns images and their prompt into the inputs of transformers' model.

Commands use `as_displayed` before they load torch, so importing this module needs only Pillow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import PIL.Image
from PIL import ImageOps
from PIL.Image import Image

from vllm_toy.reference.media_files import Media

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import ProcessorMixin

Prompt = str | tuple[int, ...]  # Text, or token ids.
Options = Mapping[str, Any]  # Keywords of a processor.
MediaOptions = Mapping[str, Options]  # Keywords for reading files, by modality.

_NOT_FOR_THE_MODEL = ("attention_mask", "labels")
_WHITE = (255, 255, 255)


def as_displayed(image: Image, background: Sequence[int] = _WHITE) -> Image:
    """The image turned as its EXIF tag says, and in RGB on the background, as vLLM documents."""
    upright = ImageOps.exif_transpose(image).convert("RGBA")
    behind = PIL.Image.new("RGBA", upright.size, tuple(background))
    return PIL.Image.alpha_composite(behind, upright).convert("RGB")


def picture_of(media: Media, media_options: MediaOptions) -> Image:
    """The picture that an engine with these `--media-io-kwargs` should give its processor."""
    options = {} if media.is_decoded else media_options.get("image", {})
    return as_displayed(media.open_image(), options.get("rgba_background_color", _WHITE))


class ImageReader(Protocol):
    """A checkpoint's way to place images in a prompt and to make tensors of them."""

    def question(self, text: str, media: Sequence[Media]) -> Prompt:
        """A prompt about these images, in the form that an engine takes for this model."""

    def inputs(
        self, prompt: Prompt, media: Sequence[Media], options: Options | None = None
    ) -> dict[str, "Tensor"]:
        """The model's arguments. `input_ids` is `[1, tokens]`, with each image's tokens.

        `options` are a request's own, and take precedence over the engine's.
        """


@dataclass(frozen=True)
class ProcessorReader:
    """An `ImageReader` on one of transformers' processors."""

    processor: "ProcessorMixin"
    options: Options
    media_options: MediaOptions

    def question(self, text: str, media: Sequence[Media]) -> str:
        if self.processor.chat_template is None:
            marks = "" if self._places_images(text, media) else self.processor.image_token
            return marks * len(media) + text
        content = [{"type": "image"} for _ in media]
        content.append({"type": "text", "text": text})
        return self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )

    def inputs(
        self, prompt: Prompt, media: Sequence[Media], options: Options | None = None
    ) -> dict[str, "Tensor"]:
        from torch import Tensor

        text = prompt if isinstance(prompt, str) else self.processor.tokenizer.decode(prompt)
        pictures = [picture_of(item, self.media_options) for item in media]
        processed = self.processor(
            text=[text],
            images=[pictures],
            return_tensors="pt",
            **{**self.options, **(options or {})},
        )
        return {
            name: x
            for name, x in processed.items()
            if isinstance(x, Tensor) and name not in _NOT_FOR_THE_MODEL
        }

    def _places_images(self, text: str, media: Sequence[Media]) -> bool:
        """Whether the processor adds image tokens to a text that has none, as PaliGemma's does."""
        try:
            token_ids = self.inputs(text, media)["input_ids"]
        except Exception:  # Most refuse such a text, each with its own error.
            return False
        marker = self.processor.tokenizer.convert_tokens_to_ids(str(self.processor.image_token))
        return bool((token_ids == marker).any())
