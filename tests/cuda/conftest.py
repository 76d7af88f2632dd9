import contextlib
import functools
import shutil
from pathlib import Path

import pytest

from tests.cuda import engines, models

pytest.register_assert_rewrite("tests.cuda.expect")


@pytest.hookimpl(tryfirst=True)  # Before -m selects by these markers.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.cuda_bed)
            item.add_marker(pytest.mark.engine)


@pytest.fixture(scope="package")
def model_of(checkpoint, tmp_path_factory):
    """As `checkpoint`, with the families of `models.py` too."""

    @functools.cache
    def write(family):
        if family not in models.DERIVED:
            return checkpoint(family)
        source, alter = models.DERIVED[family]
        folder = tmp_path_factory.mktemp(family)
        shutil.copytree(checkpoint(source), folder, dirs_exist_ok=True)
        alter(folder)
        return folder

    return write


@pytest.fixture(scope="package")
def bed(model_of, tmp_path_factory):
    """Gives the engine for a `Setup`. It starts on first use, and all tests here share it."""
    with contextlib.ExitStack() as running:

        @functools.cache
        def engine(setup):
            folder = tmp_path_factory.mktemp("bed")
            return running.enter_context(engines.start(model_of(setup.family), setup, folder))

        yield engine
