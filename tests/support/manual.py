"""The manual's examples: commands in `console` blocks, and the output that it shows for them."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
_NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?")


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def _without_numbers(line):
    return " ".join(_NUMBER.sub("#", line).split())


def assert_shows(printed, shown):
    """Numbers vary between machines. A line that ends in "..." is cut short, or stands for many."""
    rest = _without_numbers(printed)
    for line in shown.splitlines():
        wanted = _without_numbers(line.strip().removesuffix("..."))
        assert wanted in rest, f"the manual shows {line!r}, and the output is:\n{printed}"
        rest = rest[rest.index(wanted) + len(wanted) :]


class Example(NamedTuple):
    command: str
    shown: str

    def check(self, folder, port=8000):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        result = subprocess.run(
            self.command.replace(":8000", f":{port}"),
            shell=True,
            cwd=folder,
            env=os.environ | {"PATH": path, "no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, (self.command, result.stdout, result.stderr[-3000:])
        assert_shows(result.stdout, self.shown)


def examples(name):
    entries = re.split(r"^\$ ", "".join(blocks(page(name), "console")), flags=re.MULTILINE)[1:]
    assert entries
    return [Example(*entry.split("\n", 1)) for entry in entries]
