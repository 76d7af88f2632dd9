"""Pictures, video and sound, held as the files that a client sends.

Commands use this module before they load torch, so it needs only Pillow.
"""

import base64
import binascii
import io
from dataclasses import dataclass, field

import PIL.Image
from PIL.Image import Image

from vllm_toy.errors import InputError

MODALITIES = ("image", "video", "audio")  # As vLLM names them.
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass(frozen=True)
class Media:
    """One picture, video or clip of sound."""

    mime_type: str  # Such as "image/png".
    data: bytes = field(repr=False)
    # The engine gets it as a PIL image, as from `LLM.generate`, and so reads no file itself.
    is_decoded: bool = False

    @classmethod
    def from_image(cls, image: Image) -> "Media":
        """Hold a PIL image without loss, with its palette, transparency and EXIF tags."""
        tags = image.getexif()
        if image.mode not in _PNG_MODES:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        file = io.BytesIO()
        image.save(file, "PNG", exif=tags if tags else b"", compress_level=1)
        return cls("image/png", file.getvalue(), is_decoded=True)

    @classmethod
    def from_url(cls, url: str) -> "Media":
        """Read a data URL. Any other address is refused, and never fetched."""
        header, _, payload = url.partition(",")
        mime_type = header.removeprefix("data:").partition(";")[0].lower()
        is_data = header.startswith("data:") and header.endswith(";base64")
        if not is_data or mime_type.partition("/")[0] not in MODALITIES:
            raise InputError("it is no data URL in base64 of a picture, a video or sound")
        try:
            return cls(mime_type, base64.b64decode(payload, validate=True))
        except (binascii.Error, ValueError):
            raise InputError("its data URL is not valid base64") from None

    @property
    def modality(self) -> str:
        return self.mime_type.partition("/")[0]

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{base64.b64encode(self.data).decode()}"

    def open_image(self) -> Image:
        """The picture as it is stored: neither turned nor flattened."""
        # Pillow would hand an EPS file to Ghostscript.
        PIL.Image.init()
        formats = [name for name in PIL.Image.ID if name != "EPS"]
        return PIL.Image.open(io.BytesIO(self.data), formats=formats)
