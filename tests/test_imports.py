"""Imports run one way, and the lower packages work without vLLM."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_toy

SOURCE = Path(vllm_toy.__file__).parent
# A package may import those after it.
ORDER = [
    *(
        "cli",
        "demo",
        "report",
        "parity",
        "plugin",
        "workbench",
        "shadow",
        "models",
        "host",
        "compat",
    ),
    *("trace", "oracle", "ops", "settings", "errors", "log", "text"),
]


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + alias.name).split(".") for alias in node.names):
                if parts[0] == "vllm_toy" and len(parts) > 1 and parts[1] in ORDER:
                    yield parts[1]


def test_imports_point_down():
    for path in SOURCE.rglob("*.py"):
        if (package := path.relative_to(SOURCE).parts[0].removesuffix(".py")) != "__init__":
            allowed = set(ORDER[ORDER.index(package) :]) - (
                {"ops"} if package == "oracle" else set()
            )
            assert set(imported_packages(path)) <= allowed, path


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("vllm_toy, vllm_toy.cli.main, vllm_toy.plugin", ["torch", "vllm", "numpy"]),
        (
            "vllm_toy.cli.check, vllm_toy.cli.diff, vllm_toy.cli.parity",
            ["vllm", "habana_frameworks"],
        ),
        ("vllm_toy.compare.suite.runner, scripts.benchmark_cuda", ["vllm", "msgspec", "cpuinfo"]),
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
