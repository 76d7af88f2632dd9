"""`vllm-toy doctor`."""

import argparse
import contextlib
import glob
import os
import platform
import sys
from collections.abc import Iterator
from importlib.metadata import entry_points
from importlib.util import find_spec

from packaging.version import Version

from vllm_toy.cli.outcome import print_json
from vllm_toy.errors import InputError
from vllm_toy.integration.version import TESTED
from vllm_toy.ops.interface import BACKENDS
from vllm_toy.report.terminal import say
from vllm_toy.settings import PLUGIN_NAME, Settings
from vllm_toy.trace.recorder import installed_versions

Conflict = tuple[str, str]  # A problem and its fix.


def _plugins() -> list[dict[str, str]]:
    return [
        {"group": group, "name": entry.name, "target": entry.value}
        for group in ("platform", "general")
        for entry in entry_points(group=f"vllm.{group}_plugins")
    ]


def _platform() -> tuple[str, str]:
    """The class that vLLM would choose, and its device type."""
    with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to standard output.
        from vllm.platforms import current_platform

    kind = type(current_platform)
    return f"{kind.__module__}.{kind.__name__}", current_platform.device_type


def version_conflicts(versions: dict[str, str]) -> Iterator[Conflict]:
    release = {name: Version(text).release[:2] for name, text in versions.items()}
    if "vllm" not in release:
        yield (
            "vLLM is not installed, so only check, report, diff and parity work.",
            "Install vllm 0.35.0, or 0.26.0 on Gaudi.",
        )
        return
    if release["vllm"] not in TESTED:
        yield (
            f"vllm_toy is not tested with vLLM {versions['vllm']}.",
            "Use vllm 0.35.0, or 0.26.0 on Gaudi.",
        )
    if release["vllm"] <= (0, 26) and release.get("transformers", (0,)) >= (5, 17):
        yield (
            "vLLM 0.26 imports Pixtral classes that transformers 5.17 renamed.",
            "pip install 'transformers<5.17'",
        )
    if "vllm_gaudi" in release and release["vllm_gaudi"] <= (0, 26) and release["vllm"] >= (0, 35):
        yield (
            "vllm-gaudi 0.26 imports position_meshgrid, which vLLM 0.35 removed.",
            "Use vllm 0.26.0.",
        )


def _set_up_conflicts(
    versions: dict[str, str], plugins: list[dict[str, str]], device: str
) -> Iterator[Conflict]:
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None:
        needed = [p["name"] for p in plugins if p["target"].startswith((PLUGIN_NAME, "vllm_gaudi"))]
        if missing := [name for name in dict.fromkeys(needed) if name not in allowed.split(",")]:
            yield (
                f"VLLM_PLUGINS leaves out {', '.join(missing)}, so vLLM will not load that.",
                "Add it to the list, or unset VLLM_PLUGINS.",
            )
    has_habana = find_spec("habana_frameworks") is not None
    if has_habana and "vllm_gaudi" not in versions:
        yield (
            "Habana's bridge is installed, but vllm-gaudi, which owns the HPU platform, is not.",
            "Install vllm-gaudi.",
        )
    if "vllm_gaudi" in versions and not has_habana:
        yield (
            "vllm-gaudi claims this machine, but Habana's PyTorch bridge is missing.",
            "Use Habana's image, or uninstall vllm-gaudi.",
        )
    if device == "cpu" and (
        cards := glob.glob("/dev/nvidia[0-9]*") + glob.glob("/dev/accel/accel*")
    ):
        yield (
            f"{cards[0]} exists, but vLLM would serve on the CPU.",
            "Check the driver, and the variables that select visible devices.",
        )
    if "vllm" in versions and not device:
        yield (
            "vLLM finds no platform.",
            "Without an accelerator, use vllm 0.35.0 and let it load vllm_toy.",
        )
    try:
        Settings.resolve({})
    except InputError as error:
        yield f"{error}.", "Correct or unset it."


def run(args: argparse.Namespace) -> int:
    versions, plugins, conflicts = installed_versions(), _plugins(), []
    name, device = "none", ""
    try:
        if "vllm" in versions:
            name, device = _platform()
    except Exception as error:  # A broken installation is what this command is for.
        conflicts.append(
            (
                f"Choosing a platform fails: {error}",
                "Keep one platform plugin, and check that it imports.",
            )
        )
    conflicts += [*version_conflicts(versions), *_set_up_conflicts(versions, plugins, device)]
    backend = f"{device} ({BACKENDS[device].DESCRIPTION})" if device in BACKENDS else "none"
    versions = {"python": platform.python_version(), **versions}
    if args.json:
        found = [{"problem": problem, "fix": fix} for problem, fix in conflicts]
        print_json(
            {
                "versions": versions,
                "plugins": plugins,
                "platform": name,
                "backend": backend,
                "conflicts": found,
            }
        )
    else:
        say("Versions", *(f"  {package} {version}" for package, version in versions.items()))
        say("Plugins", *(f"  {p['name']} ({p['group']}): {p['target']}" for p in plugins))
        say(
            f"Platform: {name}",
            f"Back end: {backend}",
            "Conflicts" if conflicts else "No known conflicts.",
        )
        say(*(f"  {problem} Fix: {fix}" for problem, fix in conflicts))
    return int(bool(conflicts))
