"""Decodes files of pictures, video and sound by vLLM's documented rules, without vLLM's loaders.

Commands use `as_displayed` before they load torch, so importing this module needs only Pillow.
"""

import contextlib
import copy
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import PIL.Image
from PIL import ImageOps
from PIL.Image import Image

from vllm_toy.errors import ToyError
from vllm_toy.reference.media_files import Media
from vllm_toy.reference.source import NoReference, first_line

if TYPE_CHECKING:
    from numpy import ndarray
    from transformers.video_utils import VideoMetadata

Options = Mapping[str, Any]  # Keywords of a processor, or of a reader of files.
MediaOptions = Mapping[str, Options]  # As --media-io-kwargs, by modality.

_WHITE = (255, 255, 255)
_MAX_DECODED_BYTES = 2**31
_DEFAULT_FRAMES = 32
_FRAME_COUNTS = ("fps", "num_frames")
# The `video_backend` that vLLM uses for a video processor. For most it is "opencv".
_VIDEO_BACKENDS = {
    "Qwen2VLVideoProcessor": "qwen2_vl",
    "Qwen3VLVideoProcessor": "qwen3_vl",
    "Cosmos3EdgeVideoProcessor": "qwen3_vl",
    "Lfm3VlVideoProcessor": "qwen3_vl",
    "EmbeddingGemma2VideoProcessor": "embedding_gemma2",
    "Glm4vVideoProcessor": "opencv_dynamic",
    "Glm46VVideoProcessor": "glm46v",
    "Glm5NextVideoProcessor": "glm5next",
    "GlmgaVideoProcessor": "glmga",
    "Molmo2VideoProcessor": "molmo2",
}
# How MP4, Matroska, AVI, Ogg, FLV and GIF begin. FFmpeg would also follow a playlist's addresses.
_CONTAINERS = (b"\x1a\x45\xdf\xa3", b"RIFF", b"OggS", b"FLV", b"GIF8")
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")


class Video(NamedTuple):
    frames: "ndarray"  # [frames, height, width, 3], RGB in uint8: those that the model gets.
    metadata: "VideoMetadata"  # The file's rate and length, and where `frames` stand in it.


class Sound(NamedTuple):
    samples: "ndarray"  # [samples], in float32: the mean of the channels.
    rate: int

    def at_rate(self, rate: int) -> "ndarray":
        import torch
        from torchaudio.transforms import Resample

        return Resample(self.rate, rate)(torch.from_numpy(self.samples)).numpy()


def as_displayed(image: Image, background: Sequence[int] = _WHITE) -> Image:
    """The image turned as its EXIF tag says, and in RGB on `background`."""
    upright = ImageOps.exif_transpose(image).convert("RGBA")
    behind = PIL.Image.new("RGBA", upright.size, tuple(background))
    return PIL.Image.alpha_composite(behind, upright).convert("RGB")


def merged(engine: MediaOptions, request: MediaOptions | None) -> MediaOptions:
    """A request's options over the engine's. Its `fps` or `num_frames` replaces both of those."""
    options = dict(engine)
    for modality, given in (request or {}).items():
        replaced = _FRAME_COUNTS if given.keys() & _FRAME_COUNTS else ()
        kept = {key: x for key, x in engine.get(modality, {}).items() if key not in replaced}
        options[modality] = {**kept, **given}
    return options


@contextlib.contextmanager
def _restating_errors(what: str) -> Iterator[None]:
    try:
        yield
    except ToyError:
        raise
    except Exception as error:  # Each decoder has its own errors.
        raise NoReference(f"we cannot decode the {what}: {first_line(error)}") from None


@_restating_errors("picture")
def picture_of(media: Media, media_options: MediaOptions) -> Image:
    """The picture that an engine with these `--media-io-kwargs` should give its processor."""
    options = {} if media.is_decoded else media_options.get("image", {})
    return as_displayed(media.open_image(), options.get("rgba_background_color", _WHITE))


@_restating_errors("sound")
def sound_of(media: Media) -> Sound:
    try:
        import soundfile
    except (ImportError, OSError):
        raise NoReference("sound needs soundfile: pip install 'vllm[audio]'") from None

    with soundfile.SoundFile(io.BytesIO(media.data)) as file:
        _require_room("sound", 4 * file.frames * file.channels)
        return Sound(file.read(dtype="float32", always_2d=True).mean(axis=1), file.samplerate)


@_restating_errors("video")
def video_of(media: Media, media_options: MediaOptions, video_processor: Any) -> Video:
    """Decode the frames that vLLM documents for a model with this video processor."""
    import cv2
    import numpy as np
    from transformers.video_utils import VideoMetadata

    data, options = media.data, media_options.get("video", {})
    if not data.startswith(_CONTAINERS) and data[4:8] not in _MP4_BOXES:
        raise NoReference("the video is not an MP4, Matroska, WebM, AVI, Ogg, FLV or GIF file")
    stream: Any = io.BytesIO(data)  # OpenCV reads it until `release`.
    capture = cv2.VideoCapture(stream, cv2.CAP_FFMPEG, [])
    try:
        total = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        fps = capture.get(cv2.CAP_PROP_FPS)
        if not capture.isOpened() or total < 1 or not fps > 0:
            raise NoReference("OpenCV finds no frames or no frame rate in the video")
        metadata = VideoMetadata(total_num_frames=total, fps=fps, duration=total / fps)
        indices = metadata.frames_indices = _pick_frames(metadata, options, video_processor)
        area = capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
        _require_room("video", 3 * area * len(indices))
        frames: dict[int, Any] = dict.fromkeys(indices)
        for index in range(max(indices) + 1):
            if not capture.grab():
                raise NoReference(f"frame {index} of the video cannot be decoded")
            if index in frames:
                frames[index] = cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)
    finally:
        capture.release()
    return Video(np.stack([frames[index] for index in indices]), metadata)


def _pick_frames(metadata: "VideoMetadata", options: Options, video_processor: Any) -> list[int]:
    import numpy as np

    usual = _VIDEO_BACKENDS.get(type(video_processor).__name__, "opencv")
    backend = options.get("video_backend") or usual
    total = metadata.total_num_frames
    if backend == "opencv":  # Evenly spaced, and as few as either limit allows.
        counts = [total]
        if (num_frames := options.get("num_frames", _DEFAULT_FRAMES)) > 0:
            counts.append(num_frames)
        if options.get("fps", 0) > 0:
            counts.append(math.floor(metadata.duration * options["fps"]))
        return np.linspace(0, total - 1, max(1, min(counts))).astype(int).tolist()
    if backend != usual or backend not in ("qwen2_vl", "qwen3_vl"):
        raise NoReference(f"we do not know which frames vLLM's {backend} loader picks")
    # These two follow transformers' rule, with limits that do not come from the checkpoint.
    sampler = copy.copy(video_processor)
    sampler.num_frames = None
    sampler.fps = min(options.get("fps", 2), 30)
    sampler.min_frames = options.get("min_frames", 4)
    sampler.max_frames = min(options.get("max_frames", 768), 768)
    return [min(int(index), total - 1) for index in sampler.sample_frames(metadata)]


def _require_room(what: str, num_bytes: float) -> None:
    if num_bytes > _MAX_DECODED_BYTES:
        raise NoReference(f"the {what} takes more than {_MAX_DECODED_BYTES >> 30} GiB when decoded")
