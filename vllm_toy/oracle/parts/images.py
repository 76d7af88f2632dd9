"""From pictures to what transformers' model is fed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL.Image import Image
from torch import Tensor
from transformers import ProcessorMixin

Prompt = str | tuple[int, ...]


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
            return f"{self.processor.image_token * len(images)}{text}"
        content = [{"type": "image"} for _ in images]
        content.append({"type": "text", "text": text})
        return self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )

    def inputs(self, prompt: Prompt, images: Sequence[Image]) -> dict[str, Tensor]:
        text = prompt if isinstance(prompt, str) else self.processor.tokenizer.decode(prompt)
        processed = self.processor(
            text=[text], images=[list(images)], return_tensors="pt", **self.options
        )
        processed.pop("attention_mask", None)
        return {name: x for name, x in processed.items() if isinstance(x, Tensor)}
