"""Opens the pictures that users name."""

from pathlib import Path

from PIL import Image, ImageOps

from vllm_toy.errors import InputError


def open_picture(path: Path) -> Image.Image:
    """Upright, and in RGB on white, as vLLM reads them."""
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} as a picture: {reason}") from None
    white = Image.new("RGBA", upright.size, "white")
    return Image.alpha_composite(white, upright).convert("RGB")
