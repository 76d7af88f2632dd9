"""Generates the files of the built-in requests. The same arguments give the same contents."""

import io
import tempfile
import wave
from pathlib import Path

import numpy as np
from PIL import ExifTags
from PIL.Image import Exif, Image, Resampling, Transpose, blend, fromarray, linear_gradient

from vllm_toy.errors import UnsupportedError
from vllm_toy.reference.media_files import Media

QUARTER_TURN = 6  # The EXIF orientation of a picture that a camera took upright.
HALF_TURN = 3


def picture(width: int, height: int, seed: int = 0) -> Image:
    """Smooth patches of colour under fine grain, so that no two patches look alike."""
    generator = np.random.default_rng([width, height, seed])
    coarse = generator.integers(0, 256, (height // 12, width // 12, 3), dtype=np.uint8)
    patches = fromarray(coarse).resize((width, height), Resampling.BICUBIC)
    grain = fromarray(generator.integers(0, 256, (height, width, 3), dtype=np.uint8))
    return blend(patches, grain, 0.2)


def picture_file(image: Image, format: str = "PNG", **options: object) -> Media:
    file = io.BytesIO()
    image.save(file, format, **options)
    return Media(f"image/{format.lower()}", file.getvalue())


def orientation_tag(orientation: int) -> bytes:
    tags = Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags.tobytes()


def rotated_jpeg(width: int, height: int) -> Media:
    """A picture of this size that is stored on its side, with the tag that says so."""
    stored = picture(width, height).transpose(Transpose.ROTATE_90)
    return picture_file(stored, "JPEG", quality=90, exif=orientation_tag(QUARTER_TURN))


def fading(image: Image) -> Image:
    """The picture, transparent at its top and opaque at its bottom."""
    transparent = image.convert("RGBA")
    transparent.putalpha(linear_gradient("L").resize(image.size))
    return transparent


def video_file(width: int, height: int, num_frames: int, fps: float) -> Media:
    """An MP4 file whose frames all differ. The rate changes none of them."""
    try:
        import cv2
    except ImportError:
        raise UnsupportedError("it needs OpenCV: pip install opencv-python-headless") from None

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "video.mp4"
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), fps, (width, height))
        if not writer.isOpened():
            raise UnsupportedError("this build of OpenCV writes no MP4 files")
        for frame in range(num_frames):
            writer.write(np.asarray(picture(width, height, seed=frame)))
        writer.release()
        return Media("video/mp4", path.read_bytes())


def sound(num_samples: int, seed: int = 0) -> np.ndarray:
    """Gliding tones over faint noise, which swell and fade: `[samples]`, within -1 and 1."""
    generator = np.random.default_rng([num_samples, seed])
    time = np.linspace(0, 1, num_samples)
    first, last = generator.uniform(0.005, 0.12, (2, 6))  # Cycles a sample.
    pitches = np.linspace(first, last, num_samples)
    loudness = 0.6 + 0.4 * np.sin(np.outer(time, generator.uniform(5, 40, 6)))
    tones = loudness * np.sin(2 * np.pi * pitches.cumsum(axis=0))
    return 0.12 * tones.sum(axis=1) + 0.01 * generator.standard_normal(num_samples)


def sound_file(rate: int, *channels: np.ndarray) -> Media:
    """A WAV file in 16 bits."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(len(channels))
        writer.setsampwidth(2)
        writer.setframerate(rate)
        writer.writeframes((np.stack(channels, axis=1) * 2**15).astype("<i2").tobytes())
    return Media("audio/wav", file.getvalue())
