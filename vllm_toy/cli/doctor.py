"""`vllm-toy doctor`: lists versions, plugins and the platform, and their known conflicts."""

import argparse
import contextlib
import glob
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import NamedTuple

from packaging.version import Version

from vllm_toy.cli.output import print_json
from vllm_toy.errors import InputError
from vllm_toy.integration.version import TESTED
from vllm_toy.ops.interface import BACKENDS
from vllm_toy.report.terminal import say
from vllm_toy.results.report import ExitCode
from vllm_toy.settings import PLUGIN_NAME, Settings
from vllm_toy.trace.schema import installed_versions


class Conflict(NamedTuple):
    """Something in the installation that is known not to work, and what to do about it."""

    problem: str
    fix: str


@dataclass(frozen=True)
class _Plugin:
    group: str
    name: str
    target: str


@dataclass(frozen=True)
class _ChosenPlatform:
    name: str = "none"  # Of its class.
    device: str = ""


@dataclass(frozen=True)
class _Installation:
    versions: dict[str, str]
    plugins: list[_Plugin]
    platform: str
    backend: str
    conflicts: list[Conflict]


def run(args: argparse.Namespace) -> int:
    installation = _examine()
    if args.json:
        conflicts = [conflict._asdict() for conflict in installation.conflicts]
        print_json({**vars(installation), "conflicts": conflicts})
    else:
        _print(installation)
    return ExitCode.FAILED if installation.conflicts else ExitCode.PASSED


def _examine() -> _Installation:
    versions = installed_versions()
    plugins = _plugins()
    chosen = _ChosenPlatform()
    conflicts = []
    try:
        if "vllm" in versions:
            chosen = _chosen_platform()
    except Exception as error:  # A broken installation is what this command is for.
        problem = f"Choosing a platform fails: {error}"
        conflicts.append(Conflict(problem, "Keep one platform plugin, and check that it imports."))
    conflicts += version_conflicts(versions)
    conflicts += _allowlist_conflicts(plugins)
    conflicts += _device_conflicts(versions, chosen.device)
    conflicts += _settings_conflicts()
    device = chosen.device
    return _Installation(
        versions={"python": platform.python_version(), **versions},
        plugins=plugins,
        platform=chosen.name,
        backend=f"{device} ({BACKENDS[device].DESCRIPTION})" if device in BACKENDS else "none",
        conflicts=conflicts,
    )


def _plugins() -> list[_Plugin]:
    return [
        _Plugin(group, entry.name, entry.value)
        for group in ("platform", "general")
        for entry in entry_points(group=f"vllm.{group}_plugins")
    ]


def _chosen_platform() -> _ChosenPlatform:
    with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to standard output.
        from vllm.platforms import current_platform

    kind = type(current_platform)
    return _ChosenPlatform(f"{kind.__module__}.{kind.__name__}", current_platform.device_type)


def version_conflicts(versions: dict[str, str]) -> Iterator[Conflict]:
    """The known conflicts among installed versions, which are given by package name."""
    release = {name: Version(text).release[:2] for name, text in versions.items()}
    if "vllm" not in release:
        yield Conflict(
            "vLLM is not installed, so only check, report, diff and parity work.",
            "Install vllm 0.36.0, or 0.26.0 on Gaudi.",
        )
        return
    if release["vllm"] not in TESTED:
        yield Conflict(
            f"vllm_toy is not tested with vLLM {versions['vllm']}.",
            "Use vllm 0.36.0, or 0.26.0 on Gaudi.",
        )
    if release["vllm"] <= (0, 26) and release.get("transformers", (0,)) >= (5, 17):
        yield Conflict(
            "vLLM 0.26 imports Pixtral classes that transformers 5.17 renamed.",
            "pip install 'transformers<5.17'",
        )
    if "vllm_gaudi" in release and release["vllm_gaudi"] <= (0, 26) and release["vllm"] >= (0, 35):
        yield Conflict(
            "vllm-gaudi 0.26 imports position_meshgrid, which vLLM 0.35 removed.",
            "Use vllm 0.26.0.",
        )


def _allowlist_conflicts(plugins: list[_Plugin]) -> Iterator[Conflict]:
    """Whether `VLLM_PLUGINS` keeps vLLM from loading this plugin or vllm-gaudi's."""
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is None:
        return
    packages = (PLUGIN_NAME, "vllm_gaudi")
    needed = [plugin.name for plugin in plugins if plugin.target.startswith(packages)]
    missing = [name for name in dict.fromkeys(needed) if name not in allowed.split(",")]
    if missing:
        yield Conflict(
            f"VLLM_PLUGINS leaves out {', '.join(missing)}, so vLLM will not load that.",
            "Add it to the list, or unset VLLM_PLUGINS.",
        )


def _device_conflicts(versions: dict[str, str], device: str) -> Iterator[Conflict]:
    """Whether the `device` that vLLM chose fits the installed drivers and cards."""
    has_habana = find_spec("habana_frameworks") is not None
    if has_habana and "vllm_gaudi" not in versions:
        yield Conflict(
            "Habana's bridge is installed, but vllm-gaudi, which owns the HPU platform, is not.",
            "Install vllm-gaudi.",
        )
    if "vllm_gaudi" in versions and not has_habana:
        yield Conflict(
            "vllm-gaudi claims this machine, but Habana's PyTorch bridge is missing.",
            "Use Habana's image, or uninstall vllm-gaudi.",
        )
    cards = glob.glob("/dev/nvidia[0-9]*") + glob.glob("/dev/accel/accel*")
    if device == "cpu" and cards:
        yield Conflict(
            f"{cards[0]} exists, but vLLM would serve on the CPU.",
            "Check the driver, and the variables that select visible devices.",
        )
    if "vllm" in versions and not device:
        yield Conflict(
            "vLLM finds no platform.",
            "Without an accelerator, use vllm 0.36.0 and let it load vllm_toy.",
        )


def _settings_conflicts() -> Iterator[Conflict]:
    try:
        Settings.resolve({})
    except InputError as error:
        yield Conflict(f"{error}.", "Correct or unset it.")


def _print(installation: _Installation) -> None:
    say("Versions")
    for package, version in installation.versions.items():
        say(f"  {package} {version}")
    say("Plugins")
    for plugin in installation.plugins:
        say(f"  {plugin.name} ({plugin.group}): {plugin.target}")
    say(f"Platform: {installation.platform}", f"Back end: {installation.backend}")
    say("Conflicts" if installation.conflicts else "No known conflicts.")
    for conflict in installation.conflicts:
        say(f"  {conflict.problem} Fix: {conflict.fix}")
