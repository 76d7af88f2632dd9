"""From pictures to what transformers' model is fed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL.Image import Image
from torch import Tensor
from transformers import ProcessorMixin

from vllm_toy.reference.pictures import as_displayed

Prompt = str | tuple[int, ...]

_NOT_FOR_THE_MODEL = ("attention_mask", "labels")


class ImageReader(Protocol):
    def question(self, text: str, images: Sequence[Image]) -> Prompt:
        """A prompt about these images, in the form that an engine takes for this model."""

    def inputs(self, prompt: Prompt, images: Sequence[Image]) -> dict[str, Tensor]:
        """For the model's `forward`. `input_ids` is `[1, tokens]`, with each image's tokens."""


@dataclass(frozen=True)
class ProcessorReader:
    processor: ProcessorMixin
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

    def inputs(self, prompt: Prompt, images: Sequence[Image]) -> dict[str, Tensor]:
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
        """Whether it adds image tokens to a text without placeholders, as PaliGemma's does."""
        try:
            token_ids = self.inputs(text, images)["input_ids"]
        except Exception:  # Most refuse such a text, each with its own error.
            return False
        marker = self.processor.tokenizer.convert_tokens_to_ids(str(self.processor.image_token))
        return bool((token_ids == marker).any())
