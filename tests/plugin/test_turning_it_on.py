"""Flags, `enable` and variables, up to the configuration that reaches the workers."""

import logging
import re
import tomllib
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from packaging.requirements import Requirement

import vllm_toy
from tests.support import checkpoints
from tests.support.modules import vllm_context
from vllm_toy import plugin
from vllm_toy.errors import InputError, UnsupportedError
from vllm_toy.integration import version
from vllm_toy.integration.patching import wrap
from vllm_toy.log import logger
from vllm_toy.plugin import config, detection
from vllm_toy.settings import Settings


@pytest.fixture(autouse=True)
def _off_again(monkeypatch):
    monkeypatch.delenv("VLLM_TOY_SHADOW_MODEL")  # These tests see the true defaults.
    yield
    plugin.enabled.clear()


@pytest.fixture
def log(caplog):
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="module")
def parser():
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    with vllm_context():
        return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


@pytest.fixture
def settings_of(parser, monkeypatch):
    """What a command line leaves in `additional_config`, without loading a model."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    monkeypatch.setattr(config, "build_config", lambda build, args, settings: build(args))

    def run(*flags):
        engine_args = AsyncEngineArgs.from_cli_args(
            parser.parse_args(["--model", checkpoints.GPT2, *map(str, flags)])
        )
        extra = config.create(plugin.enabled, lambda args: args.additional_config, engine_args)
        return Settings(**extra["vllm_toy"]) if extra else None

    return run


def test_nothing_happens_unless_asked_for(settings_of):
    assert settings_of() is None


def test_help_lists_our_flags(parser, capsys):
    with pytest.raises(SystemExit):
        parser.parse_args(["--help=vllm_toy"])
    assert "--toy-shadow-budget" in capsys.readouterr().out


def test_each_route_turns_the_replacement_on(settings_of, monkeypatch):
    assert settings_of("--plugin", "vllm_toy") == Settings(replace=True)
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_TOY", "1")
        assert settings_of() == Settings(replace=True)
    vllm_toy.enable()
    assert settings_of() == Settings(replace=True)


def test_shadow_alone_replaces_nothing(settings_of, tmp_path):
    assert settings_of("--toy-shadow", tmp_path) == Settings(
        shadow=str(tmp_path), shadow_budget=0.03
    )


def test_flags_and_arguments_override_the_environment(settings_of, monkeypatch, tmp_path):
    for name, value in (("", "1"), ("_SHADOW", str(tmp_path)), ("_SHADOW_BUDGET", "all")):
        monkeypatch.setenv(f"VLLM_TOY{name}", value)
    assert settings_of("--toy-shadow-budget", 0.1) == Settings(
        replace=True, shadow=str(tmp_path), shadow_budget=0.1
    )
    vllm_toy.enable(replace=False)
    assert settings_of() == Settings(replace=False, shadow=str(tmp_path), shadow_budget="all")
    vllm_toy.enable(shadow_budget=0.03)
    assert settings_of().shadow_budget == 0.03


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--plugin", "vllm-toy"), "did you mean vllm_toy?"),
        (("--toy-shadow-budget", "3"), "up to 1"),
        (("--toy-shadow-max-size", "lots"), "such as 500M"),
        (("--toy-shadow", f"{__file__}/trace"), "cannot write a trace"),
    ],
)
def test_a_bad_flag_stops_the_server_with_the_reason(settings_of, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        settings_of(*flags)
    assert message in capsys.readouterr().err


def test_bad_variables_and_arguments_are_named(monkeypatch):
    with pytest.raises(InputError, match="unknown setting 'shadw'"):
        vllm_toy.enable(shadw="trace")
    monkeypatch.setenv("VLLM_TOY", "maybe")
    with pytest.raises(InputError, match="VLLM_TOY must be 1 or 0"):
        Settings.resolve({})
    monkeypatch.setenv("VLLM_PLUGINS", "hpu")
    with pytest.raises(UnsupportedError, match="add vllm_toy to that list"):
        vllm_toy.enable()


def test_vllm_knows_our_variables(parser):
    from vllm import envs

    assert {
        "VLLM_TOY",
        "VLLM_TOY_SHADOW",
        "VLLM_TOY_SHADOW_BUDGET",
    } <= envs.environment_variables.keys()


def test_a_new_trace_directory_finds_the_same_compiled_code(parser, monkeypatch):
    from vllm import envs

    def key(directory):
        monkeypatch.setenv("VLLM_TOY_SHADOW", directory)
        with vllm_context() as built:
            built.additional_config = {"vllm_toy": {"shadow": directory}}
            factors = getattr(built, "compile_factors", None) or built.compute_hash
            found = (factors(), envs.compile_factors())
        assert config.overrides(built) == {"shadow": directory}
        return found

    assert key("monday") == key("tuesday") != key("")


@pytest.mark.parametrize(
    ("others", "claims"),
    [([lambda: None, lambda: 1 / 0], True), ([lambda: None, lambda: "a.Platform"], False)],
)
def test_the_host_platform_stands_aside_for_any_other(monkeypatch, others, claims):
    monkeypatch.setattr(detection, "_other_detectors", lambda: others)
    monkeypatch.setattr(detection, "vllm_release", lambda: (0, 35))
    assert (detection.host_platform.__wrapped__() is not None) == claims


@pytest.fixture
def install(monkeypatch):
    """Pretends that this process is new, and has this version of vLLM."""
    version.warn_if_untested.cache_clear()
    yield lambda text: monkeypatch.setattr(version, "version", lambda name: text)
    version.warn_if_untested.cache_clear()


@pytest.mark.parametrize(
    ("installed", "warnings"),
    [("0.26.0+gaudi", 0), ("0.35.0", 0), ("0.36.1rc1", 0), ("0.30.0", 1), ("1.0.0", 1), ("dev", 1)],
)
@pytest.mark.parametrize("flags", [(), ("--plugin", "vllm_toy")])
def test_an_untested_version_gets_one_warning(
    settings_of, log, install, installed, warnings, flags
):
    install(installed)
    for _ in range(2):
        settings_of(*flags)
    records = set(log.records)  # One that propagates reaches the handler twice.
    assert sum(f"not with {installed}" in x.getMessage() for x in records) == warnings


def test_a_vllm_under_another_distribution_name_has_a_version(monkeypatch):
    monkeypatch.setattr(version, "version", mock.Mock(side_effect=PackageNotFoundError))
    monkeypatch.setattr("vllm.__version__", "0.37.0+vendor")
    assert version.vllm_release() == (0, 37)


def test_installing_keeps_whatever_vllm_and_torch_are_there():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    bounds = {x.name: str(x.specifier) for x in map(Requirement, project["dependencies"])}
    assert (bounds["vllm"], bounds["torch"]) == ("", "")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda patch, owner: patch.delattr(owner, "init_device"), "init_device"),
        (
            lambda patch, owner: patch.setattr(owner, "init_device", lambda: None),
            "init_device(self)",
        ),
    ],
)
def test_registering_fails_loudly_where_vllm_has_changed(parser, monkeypatch, change, named):
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    change(monkeypatch, WorkerWrapperBase)
    with pytest.raises(UnsupportedError, match=re.escape(f"WorkerWrapperBase.{named}, which vLLM")):
        plugin.register()


def test_a_patch_applies_once_and_names_a_changed_target():
    owner = SimpleNamespace(step=lambda size: size)

    def add_one(original, size):
        return original(size) + 1

    for _ in range(2):
        wrap(owner, "step", add_one, "size")
    assert owner.step(1) == 2
    with pytest.raises(UnsupportedError, match=r"step\(length\)"):
        wrap(owner, "step", lambda original: None, "length")
