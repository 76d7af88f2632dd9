"""Turns images and their prompt into the inputs of transformers' model.

Commands use `as_displayed` before they load torch, so importing this module needs only Pillow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import PIL.Image
from PIL import ImageOps
from PIL.Image import Image

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import ProcessorMixin

Prompt = str | tuple[int, ...]  # Text, or token ids.

_NOT_FOR_THE_MODEL = ("attention_mask", "labels")


def as_displayed(image: Image) -> Image:
    """The image turned as its EXIF tag says, and in RGB on white. vLLM documents both rules."""
    upright = ImageOps.exif_transpose(image).convert("RGBA")
    white = PIL.Image.new("RGBA", upright.size, "white")
    return PIL.Image.alpha_composite(white, upright).convert("RGB")


class ImageReader(Protocol):
    """A checkpoint's way to place images in a prompt and to make tensors of them."""

    def question(self, text: str, images: Sequence[Image]) -> Prompt:
        """A prompt about these images, in the form that an engine takes for this model."""

    def inputs(self, prompt: Prompt, images: Sequence[Image]) -> dict[str, "Tensor"]:
        """The model's arguments. `input_ids` is `[1, tokens]`, with each image's tokens."""


@dataclass(frozen=True)
class ProcessorReader:
    """An `ImageReader` on one of transformers' processors."""

    processor: "ProcessorMixin"
    options: Mapping[str, object]

    def question(self, text: str, images: Sequence[Image]) -> str:
        if self.processor.chat_template is None:
            marks = "" if self._places_images(text, images) else self.processor.image_token
            return marks * len(images) + text
        content = [{"type": "image"} for _ in images]
        content.append({"type": "text", "text": text})
        return self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )

    def inputs(self, prompt: Prompt, images: Sequence[Image]) -> dict[str, "Tensor"]:
        from torch import Tensor

        text = prompt if isinstance(prompt, str) else self.processor.tokenizer.decode(prompt)
        pictures = [as_displayed(image) for image in images]
        processed = self.processor(
            text=[text], images=[pictures], return_tensors="pt", **self.options
        )
        return {
            name: x
            for name, x in processed.items()
            if isinstance(x, Tensor) and name not in _NOT_FOR_THE_MODEL
        }

    def _places_images(self, text: str, images: Sequence[Image]) -> bool:
        """Whether the processor adds image tokens to a text that has none, as PaliGemma's does."""
        try:
            token_ids = self.inputs(text, images)["input_ids"]
        except Exception:  # Most refuse such a text, each with its own error.
            return False
        marker = self.processor.tokenizer.convert_tokens_to_ids(str(self.processor.image_token))
        return bool((token_ids == marker).any())
