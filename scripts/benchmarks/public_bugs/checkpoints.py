"""The generated checkpoints of the cases."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from tests.support import checkpoints, vision_checkpoints

_FOLDER = tempfile.TemporaryDirectory(prefix="public-bugs-")


def write(folder: Path, family: str, seed: int = 0) -> None:
    if family in checkpoints.DECODERS:
        checkpoints.write_decoder(folder, family, seed)
    elif family in vision_checkpoints.VISION_MODELS:
        vision_checkpoints.write_vision_model(folder, family, seed)
    else:
        checkpoints.write_pixtral_hf(folder, family, seed)


def folder_of(checkpoint: str | Callable[[Path], None]) -> Path:
    """Write a `Setup`'s checkpoint, once for this process and all that it forks."""
    folder = Path(_FOLDER.name, checkpoint if isinstance(checkpoint, str) else str(id(checkpoint)))
    if folder.exists():
        return folder
    unfinished = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    torch.manual_seed(0)  # A run that resumes must get the same weights.
    if isinstance(checkpoint, str):
        write(unfinished, checkpoint)
    else:
        checkpoint(unfinished)
    return unfinished.rename(folder)
