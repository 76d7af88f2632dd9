"""One request with three images, for the models of `vision_checkpoints`."""

import torch
import transformers

from tests.support.inputs import noise_images
from tests.support.vision_checkpoints import PLACEHOLDERS

# Qwen2.5-VL's windows are 112 pixels wide, so each image's edges cut some short.
IMAGES = noise_images(sizes=((308, 140), (112, 196), (252, 168)))
TEXT = "These pictures show"


def prompt(family):
    """As the checkpoints' chat template lays out `messages(IMAGES, TEXT)`."""
    return len(IMAGES) * PLACEHOLDERS[family] + TEXT


@torch.no_grad()
def transformers_logprobs(folder, family):
    """The prompt's tokens, and after each the logprobs of the next, `[tokens, vocabulary]`."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = processor(images=IMAGES, text=prompt(family), return_tensors="pt")
    return inputs["input_ids"][0].tolist(), model(**inputs).logits[0].log_softmax(-1)
