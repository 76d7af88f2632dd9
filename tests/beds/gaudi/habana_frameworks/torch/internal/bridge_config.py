"""The bridge's settings. Unlike a card, the bed computes values in compile-only mode too."""

import contextlib
from unittest import mock

_settings = {"PT_COMPILE_ONLY_MODE": False}


@contextlib.contextmanager
def env_setting(name, value):
    if name not in _settings:
        raise KeyError(name)
    with mock.patch.dict(_settings, {name: value}):
        yield


def get_pt_compile_only_mode():
    return _settings["PT_COMPILE_ONLY_MODE"]
