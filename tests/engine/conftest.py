import functools
from pathlib import Path

import pytest

from tests.support import checkpoints
from vllm_toy.demo.checkpoint import write_pixtral


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.engine)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a generated model, by family."""

    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "pixtral":
            write_pixtral(folder)
        elif family in ("llava", "mistral3", "lighton"):
            checkpoints.write_pixtral_hf(folder, family)
        else:
            checkpoints.write_decoder(folder, family)
        return folder

    return write
