"""Sound engines, on which `verify` and its sampled requests must find no bug."""

import functools

from scripts.benchmarks.public_bugs import checkpoints
from scripts.benchmarks.public_bugs.case import Bed, Setup
from scripts.benchmarks.public_bugs.trials import Trial

_FAMILIES = ("llama", "qwen3", "mistral", "qwen3_moe", "granite", "phi3", "olmo2")
_DTYPES = ("bfloat16", "float16", "float32")
# The host platform has no async scheduling. The CUDA bed has, and is slow.
_ON_THE_CUDA_BED = 25  # One run in so many.


def sound_trials(count: int) -> list[Trial]:
    """Each has its own seed, for its weights and for the engine."""
    trials = []
    for seed in range(count):
        family = _FAMILIES[seed % len(_FAMILIES)]
        dtype = _DTYPES[seed % len(_DTYPES)]
        flags = {"dtype": dtype, "seed": seed}
        name = f"sound run {seed}: {family}, {dtype}"
        bed = Bed.HOST
        if (seed + 1) % _ON_THE_CUDA_BED == 0:
            bed = Bed.CUDA
            is_async = (seed + 1) // _ON_THE_CUDA_BED % 2 == 1
            flags |= {"async_scheduling": is_async, "max_model_len": 256}
            name += f", CUDA bed, {'async' if is_async else 'sync'}"
        checkpoint = functools.partial(checkpoints.write, family=family, seed=seed)
        trials.append(Trial(name, Setup(checkpoint, flags, bed)))
    return trials
