"""How the sampled rows of a decoder layer's call leave the device."""

from typing import Any

from vllm_toy.integration.capture.base import CallListener, Capture, KernelCall, Replays
from vllm_toy.integration.capture.in_graphs import CudaGraphCapture, RegionCapture
from vllm_toy.integration.capture.in_python import PythonCapture

__all__ = ["CAPTURES", "CallListener", "Capture", "KernelCall", "Replays", "capture_for"]

# The first that fits is used, and the last fits every engine.
CAPTURES: list[type[Capture]] = [RegionCapture, CudaGraphCapture, PythonCapture]


def capture_for(vllm_config: Any) -> type[Capture]:
    return next(capture for capture in CAPTURES if capture.fits(vllm_config))
