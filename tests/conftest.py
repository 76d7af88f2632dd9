import functools
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from vllm_toy.compare.parity_suite import why_absent

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
# Or each engine starts to compile a CUDA launcher, which vLLM imports and no test uses.
os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"
# Workers that vLLM spawns must find the tests' probe.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)
os.environ.pop("VLLM_LOGGING_LEVEL", None)  # Tests read the log.
for name in [name for name in os.environ if name.startswith("VLLM_TOY")]:
    del os.environ[name]
# The reference's process adds ten seconds to an engine, so only its own tests turn it on.
os.environ["VLLM_TOY_SHADOW_MODEL"] = "0"

if find_spec("hypothesis"):  # The tests for a GPU do without it.
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=60, database=None
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    for device in ("cuda", "hpu"):
        if item.get_closest_marker(device) and (reason := why_absent(device)):
            pytest.skip(reason)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a generated model, by family."""
    # Not at the top: the tests for a GPU do without vLLM's dependencies.
    from tests.support import audio_checkpoints, checkpoints, vision_checkpoints
    from vllm_toy.demo.inputs import write_pixtral

    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "pixtral":
            write_pixtral(folder)
        elif family in ("llava", "mistral3", "lighton"):
            checkpoints.write_pixtral_hf(folder, family)
        elif family in vision_checkpoints.VISION_MODELS:
            vision_checkpoints.write_vision_model(folder, family)
        elif family in audio_checkpoints.AUDIO_MODELS:
            audio_checkpoints.write_audio_model(folder, family)
        else:
            checkpoints.write_decoder(folder, family)
        return folder

    return write
