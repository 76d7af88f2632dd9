import pytest

from tests.support.warm import warm_python


@pytest.fixture(scope="session")
def _warm_python(tmp_path_factory):
    with warm_python(tmp_path_factory.mktemp("warm")) as program:
        yield program


@pytest.fixture
def _warm_engines(_warm_python, monkeypatch):
    """The command's engines are forked from a process that has imported vLLM."""
    monkeypatch.setattr("sys.executable", _warm_python)
