"""Files of pictures, video and sound, each unlike any before it."""

import io
import itertools
import tempfile
from pathlib import Path

import cv2
import numpy as np
import soundfile

from vllm_toy.reference.media_files import Media

_SEEDS = itertools.count()  # New media never hit a cache that an earlier run has filled.


def sound(seconds, rate=16000):
    generator = np.random.default_rng(next(_SEEDS))
    time = np.arange(round(seconds * rate)) / rate
    samples = 0.3 * np.sin(3000 * time * (1 + time)) + 0.05 * generator.normal(size=len(time))
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="WAV")
    return Media("audio/wav", file.getvalue())


def _pixels(*shape):
    return np.random.default_rng(next(_SEEDS)).integers(0, 256, (*shape, 3), dtype=np.uint8)


def video(num_frames, fps):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), fps, (96, 64))
        for frame in _pixels(num_frames, 64, 96):
            writer.write(frame)
        writer.release()
        return Media("video/mp4", path.read_bytes())


def picture(width, height):
    return Media("image/png", cv2.imencode(".png", _pixels(height, width))[1].tobytes())
