"""Sound engines, on which `verify` and its sampled requests must find no bug."""

import functools

from scripts.benchmarks.public_bugs import checkpoints
from scripts.benchmarks.public_bugs.case import Bed, Setup
from scripts.benchmarks.public_bugs.trials import Trial

_FAMILIES = ("llama", "qwen3", "mistral", "qwen3_moe", "granite", "phi3", "olmo2")
_DTYPES = ("bfloat16", "float16", "float32")
_SMALL = {"max_model_len": 256, "max_num_batched_tokens": 256}
_HOST_WIDTH = 32
# The engine's generator runs on, so requests without a seed draw new numbers in each run.
_RUNS_PER_ENGINE = 5
# The host platform has no async scheduling. The CUDA bed has, and is slow.
_ON_THE_CUDA_BED = 50  # One run in so many.


def sound_trials(count: int) -> list[Trial]:
    """Each engine has its own seed, for its weights and for its sampler."""
    trials = []
    for run in range(count):
        seed = run // _RUNS_PER_ENGINE
        family = _FAMILIES[seed % len(_FAMILIES)]
        dtype = _DTYPES[seed % len(_DTYPES)]
        flags = _SMALL | {"dtype": dtype, "seed": seed}
        name = f"sound run {run}: {family}, {dtype}"
        if (run + 1) % _ON_THE_CUDA_BED:
            setup = Setup(_checkpoint(family, seed), flags | {"max_num_seqs": _HOST_WIDTH})
        else:
            is_async = (run + 1) // _ON_THE_CUDA_BED % 2 == 1
            name = f"sound run {run}: llama, {dtype}, CUDA bed, {'async' if is_async else 'sync'}"
            flags |= {"async_scheduling": is_async}
            setup = Setup(_checkpoint("llama", seed), flags, Bed.CUDA)
        trials.append(Trial(name, setup))
    return trials


@functools.cache  # Setups are equal only if they hold the same function.
def _checkpoint(family: str, seed: int) -> functools.partial[None]:
    return functools.partial(checkpoints.write, family=family, seed=seed)
