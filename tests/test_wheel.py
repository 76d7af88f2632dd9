"""What `pip install` gets."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import vllm_toy

ROOT = Path(__file__).parents[1]


@pytest.mark.thorough  # It downloads the build back end.
def test_a_wheel_holds_every_file_of_the_package_and_the_licence(tmp_path):
    uv = shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent)
    if uv is None:
        pytest.skip("uv is not installed")
    # It builds the wheel from the source archive, which so is tested too.
    subprocess.run([uv, "build", "--python", sys.executable, "-o", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
    files = [path for path in (ROOT / "vllm_toy").rglob("*") if path.is_file()]
    sources = {str(path.relative_to(ROOT)) for path in files if path.suffix != ".pyc"}
    assert {name for name in names if name.startswith("vllm_toy/")} == sources
    assert f"vllm_toy-{vllm_toy.__version__}.dist-info/licenses/LICENSE" in names
