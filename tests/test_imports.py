"""Imports run one way, and the lower packages work without vLLM."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_toy

SOURCE = Path(vllm_toy.__file__).parent
# A package may import those after it.
PACKAGES = [
    *("cli", "demo", "report", "verification", "compare", "workbench", "plugin", "shadow"),
    *("models", "host", "integration", "results", "trace", "oracle", "reference", "ops"),
    *("settings", "errors", "log", "text"),
]
# The same, within the oracle for attention.
STEPS = ["check", "diagnosis", "comparison", "rounding", "exact"]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_among(root, parts):
    """Pairs of the part of `root` that imports, and the part that it imports."""
    prefix = ".".join(root.relative_to(SOURCE.parent).parts) + "."
    for path in root.rglob("*.py"):
        importer = path.relative_to(root).parts[0].removesuffix(".py")
        for name in imports_of(path):
            imported = name.removeprefix(prefix).partition(".")[0]
            if name.startswith(prefix) and importer in parts and imported in parts:
                yield importer, imported


def upward(root, order):
    pairs = set(imports_among(root, order))
    assert pairs
    return {pair for pair in pairs if order.index(pair[0]) > order.index(pair[1])}


def test_every_package_has_its_place():
    present = {path.relative_to(SOURCE).parts[0] for path in SOURCE.rglob("*.py")}
    assert {name.removesuffix(".py") for name in present} == {*PACKAGES, "__init__"}


def test_imports_point_down():
    assert not upward(SOURCE, PACKAGES)


def test_the_oracle_shares_no_code_with_the_ops():
    assert ("oracle", "ops") not in set(imports_among(SOURCE, PACKAGES))


def test_a_tensor_goes_one_way_through_the_oracle():
    assert not upward(SOURCE / "oracle" / "attention", STEPS)


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            "vllm_toy, vllm_toy.cli.main, vllm_toy.cli.verify, vllm_toy.plugin",
            ["torch", "vllm", "numpy"],
        ),
        (
            "vllm_toy.cli.check, vllm_toy.cli.diff, vllm_toy.cli.parity, "
            "vllm_toy.verification.remote",
            ["vllm", "habana_frameworks"],
        ),
        ("vllm_toy.compare.parity_suite, scripts.benchmarks.cuda", ["vllm", "msgspec", "cpuinfo"]),
        ("vllm_toy.shadow.model.launcher", ["vllm", "transformers"]),
        # Every process of vLLM imports these, also where the plugin is off.
        (
            "vllm_toy.plugin.config, vllm_toy.plugin.worker",
            ["vllm_toy.reference.checkpoint", "vllm_toy.integration.attention"],
        ),
    ],
)
def test_these_work_without(modules, absent):
    subprocess.run(
        [
            sys.executable,
            "-c",
            f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}",
        ],
        check=True,
    )
