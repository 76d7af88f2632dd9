import base64
import io

import numpy as np
from PIL import Image

# Unequal and not square, or a swap of rows and columns would go unseen.
SIZES = ((168, 84), (56, 196), (252, 112))

PROMPTS = (
    "The capital of France is",
    "Once upon a time, in a village at the foot of a tall mountain, there lived an old clockmaker "
    "who had never been late for anything, until the morning when all of his clocks stopped and",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Water boils at",
)


def noise_images(seed=0, sizes=SIZES):
    random = np.random.default_rng(seed)
    return [
        Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        for width, height in sizes
    ]


def data_url(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def messages(images, text="Describe these pictures."):
    urls = [image if isinstance(image, str) else data_url(image) for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def random_tokens(length, seed, below=260):
    return np.random.default_rng(seed).integers(20, below, length).tolist()
