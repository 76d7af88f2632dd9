"""Tokens and pixel values, from mistral_common."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from mistral_common.protocol.instruct.chunk import ImageChunk, TextChunk
from mistral_common.protocol.instruct.messages import UserMessage
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import TokenizerVersion
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL.Image import Image
from torch import Tensor
from transformers import MistralCommonBackend, PreTrainedTokenizerBase

from vllm_toy.errors import InputError
from vllm_toy.reference.images import Prompt
from vllm_toy.reference.pictures import as_displayed
from vllm_toy.reference.repository import Repository
from vllm_toy.reference.source import NoReference, first_line

_FILES = [
    "tekken.json",
    *(f"tokenizer.model.{x.value}{end}" for x in reversed(TokenizerVersion) for end in ("m1", "")),
    "tokenizer.model",
]


def load_tokenizer(repository: Repository) -> MistralCommonBackend | None:
    path = repository.find(*_FILES)
    if path is None:
        return None
    try:
        return MistralCommonBackend(path)
    except Exception as error:  # Each tokenizer library has its own errors.
        raise NoReference(f"mistral_common cannot load {path.name}: {first_line(error)}") from None


def _chunk(image: Image) -> ImageChunk:
    return ImageChunk(image=as_displayed(image))


@dataclass(frozen=True)
class MistralReader:
    tokenizer: MistralTokenizer

    def question(self, text: str, images: Sequence[Image]) -> tuple[int, ...]:
        content = [*map(_chunk, images), TextChunk(text=text)]
        request = ChatCompletionRequest(messages=[UserMessage(content=content)])
        return tuple(self.tokenizer.encode_chat_completion(request).tokens)

    def inputs(self, prompt: Prompt, images: Sequence[Image]) -> dict[str, Tensor]:
        if isinstance(prompt, str):
            raise InputError(
                "in the Mistral format, text cannot place images. Give prompt_token_ids from "
                "mistral_common's encode_chat_completion, or the images alone"
            )
        encoder = self.tokenizer.instruct_tokenizer.image_encoder
        pictures = [torch.tensor(encoder(_chunk(image)).image) for image in images]
        sizes = torch.tensor([picture.shape[1:] for picture in pictures])  # Heights and widths.
        height, width = sizes.amax(dim=0).tolist()
        padded = [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in pictures]
        return {
            "input_ids": torch.tensor([prompt]),
            "pixel_values": torch.stack(padded).float(),
            "image_sizes": sizes,
        }


def reader_of(tokenizer: PreTrainedTokenizerBase) -> MistralReader:
    is_mistral = isinstance(tokenizer, MistralCommonBackend)
    if not is_mistral or tokenizer.tokenizer.instruct_tokenizer.image_encoder is None:
        raise NoReference("it has no tokenizer of Mistral's that reads images")
    return MistralReader(tokenizer.tokenizer)
