"""Opens the pictures that users name."""

from pathlib import Path

from PIL import ExifTags, Image

from vllm_toy.errors import InputError
from vllm_toy.reference.images import as_displayed

_ORIENTATION = ExifTags.Base.Orientation


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip wider samples, and so turn most pictures white or black."""
    if image.mode.startswith("I;16"):
        return image.convert("I").point(lambda sample: sample / 256).convert("L")
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit samples have no fixed range; save it with 8 or 16 bits")
    return image


def read_picture(path: Path) -> Image.Image:
    """In 8 bits. It keeps its transparency and its EXIF orientation, for an engine to apply."""
    try:
        with Image.open(path) as image:
            mode = "RGBA" if image.has_transparency_data else "RGB"
            picture = _in_8_bits(image).convert(mode)
            tags = Image.Exif()
            tags[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} as a picture: {reason}") from None
    picture.info = {"exif": tags.tobytes()}
    return picture


def open_picture(path: Path) -> Image.Image:
    return as_displayed(read_picture(path))
