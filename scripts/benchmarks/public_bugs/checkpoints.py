"""The generated checkpoints of the cases."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests.support import checkpoints, vision_checkpoints

_FOLDER = tempfile.TemporaryDirectory(prefix="public-bugs-")


def write(folder: Path, family: str, seed: int = 0) -> None:
    if family in checkpoints.DECODERS:
        checkpoints.write_decoder(folder, family, seed)
    elif family in vision_checkpoints.VISION_MODELS:
        vision_checkpoints.write_vision_model(folder, family, seed)
    else:
        checkpoints.write_pixtral_hf(folder, family, seed)


@functools.cache
def folder_of(checkpoint: str | Callable[[Path], None]) -> Path:
    """Write a `Setup`'s checkpoint, once for each process."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    if isinstance(checkpoint, str):
        write(folder, checkpoint)
    else:
        checkpoint(folder)
    return folder
