"""An H100 for vLLM, emulated by the CPU. `scripts/cuda_bed.sh` puts this package on the path."""


def platform_class() -> str:
    """The platform plugin. Importing the class puts the device in place."""
    return "cuda_bed.platform.BedPlatform"
