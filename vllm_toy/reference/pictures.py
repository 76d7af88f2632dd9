"""What a picture shows, whatever the way in which it is stored. It needs no torch."""

from PIL import Image, ImageOps


def as_displayed(image: Image.Image) -> Image.Image:
    """Turned as its EXIF tag says, and in RGB on white. vLLM documents both rules."""
    upright = ImageOps.exif_transpose(image).convert("RGBA")
    white = Image.new("RGBA", upright.size, "white")
    return Image.alpha_composite(white, upright).convert("RGB")
