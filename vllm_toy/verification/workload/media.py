"""The built-in requests with media. They are the same in every run."""

from collections.abc import Iterator

import numpy as np
from PIL.Image import Image, Resampling, blend, fromarray

from vllm_toy.reference.media_files import Media
from vllm_toy.verification.traits import Trait
from vllm_toy.verification.workload.builder import Step, WorkloadBuilder, not_taken

# Width and height. Thin pictures are cheap for a model that cuts the long side into tiles.
PICTURE_SIZES = ((232, 56), (42, 174))


def media_steps(builder: WorkloadBuilder) -> Iterator[Step]:
    if not builder.reads_images:
        return
    max_images = builder.limits.max_media.get("image", 0)
    if max_images == 0:
        yield not_taken(Trait.IMAGES, "none can be sent to this engine")
        return
    if max_images == 1:
        yield not_taken(
            "unequal images in one request",
            "the model or --limit-mm-per-prompt allows one",
        )
    images = [Media.from_image(picture(*size)) for size in PICTURE_SIZES[:max_images]]
    prompt = builder.question_about(images)
    request = builder.request("images", prompt, 8, images)
    if request is None:
        yield builder.too_long(Trait.IMAGES, builder.length_of(prompt, images))
    else:
        yield [request]


def picture(width: int, height: int) -> Image:
    """Smooth patches of colour under fine grain, so that no two patches look alike."""
    generator = np.random.default_rng([width, height])
    coarse = generator.integers(0, 256, (height // 12, width // 12, 3), dtype=np.uint8)
    patches = fromarray(coarse).resize((width, height), Resampling.BICUBIC)
    grain = fromarray(generator.integers(0, 256, (height, width, 3), dtype=np.uint8))
    return blend(patches, grain, 0.2)
