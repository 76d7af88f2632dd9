"""Opens the pictures that users name."""

from pathlib import Path

from PIL import Image, ImageOps

from vllm_toy.errors import InputError


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip wider samples, and so turn most pictures white or black."""
    if image.mode.startswith("I;16"):
        return image.convert("I").point(lambda sample: sample / 256).convert("L")
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit samples have no fixed range; save it with 8 or 16 bits")
    return image


def open_picture(path: Path) -> Image.Image:
    """Upright, and in RGB on white, as vLLM reads them."""
    try:
        with Image.open(path) as image:
            upright = _in_8_bits(ImageOps.exif_transpose(image)).convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} as a picture: {reason}") from None
    white = Image.new("RGBA", upright.size, "white")
    return Image.alpha_composite(white, upright).convert("RGB")
