"""The docs' examples run, and their links lead somewhere."""

import pkgutil
import re
from pathlib import Path

import pytest

from vllm_toy.oracle.finding import CAUSES, HEALTH
from vllm_toy.settings import OPTIONS

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("checking.md", "bug (window_dropped"),
        ("workbench.md", "Your function: bug (mask_dropped"),
        ("traces.md", "decode bug"),
    ],
)
def test_python_examples_run(name, printed, capsys, monkeypatch, tmp_path):
    (tmp_path / "trace").symlink_to(ROOT / "tests/trace/version_1")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)), {})
    assert printed in capsys.readouterr().out


def test_links_lead_somewhere():
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
            target = path.parent / file if file else path
            assert target.exists(), (path.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ], (path.name, anchor)


def test_the_map_of_the_code_names_what_exists():
    text = page("code.md")
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", text)
    homes = (ROOT, ROOT / "vllm_toy", ROOT / "vllm_toy/oracle/attention")
    assert paths
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []
    for name in re.findall(r"`(vllm_toy\.[\w.]+)`", text):
        assert pkgutil.resolve_name(name)


def test_every_setting_cause_and_flag_is_documented():
    assert all(
        option.flag in page("settings.md") and option.variable in page("settings.md")
        for option in OPTIONS
    )
    assert all(f"`{name}`" in page("checking.md") for name in (*CAUSES, *HEALTH))
