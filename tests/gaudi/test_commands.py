"""The launcher, and the commands that start no engine."""

import json
import signal
from pathlib import Path

import pytest

from tests.gaudi import bed
from vllm_toy.compare.parity_cases import CASES


def test_without_a_command_it_prints_its_usage():
    result = bed.run()
    assert result.returncode == 2
    assert result.stderr.startswith("Usage: ")


def test_the_command_runs_in_the_callers_directory(tmp_path):
    assert Path(bed.output_of("pwd", cwd=tmp_path).strip()).samefile(tmp_path)


@pytest.mark.parametrize(("script", "code"), [("exit 7", 7), ("kill $$", -signal.SIGTERM)])
def test_the_commands_fate_is_the_launchers(script, code):
    assert bed.run("sh", "-c", script).returncode == code


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_GAUDI_SOURCE", "no such file"),
        ("VLLM_GAUDI_SOURCE", __file__),
        ("GAUDI_BED_CACHE_GIB", "plenty"),
        ("PT_HPU_LAZY_MODE", "1"),
    ],
    ids=["missing source", "not an archive", "cache size", "lazy mode"],
)
def test_a_bad_setting_is_named_in_one_line(name, value):
    result = bed.run("true", **{name: value})
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert name in line


def test_doctor_finds_vllm_gaudi_and_no_conflict():
    report = json.loads(bed.output_of("vllm-toy", "doctor", "--json"))
    assert report["platform"] == "vllm_gaudi.platform.HpuPlatform"
    assert report["versions"]["vllm_gaudi"] == "0.26.0"
    assert report["backend"].startswith("hpu")
    assert report["conflicts"] == []


def test_the_parity_suite_passes():
    report = json.loads(bed.output_of("vllm-toy", "parity", "--device", "hpu", "--json"))
    assert report["device"].startswith("hpu")
    assert [case["verdict"] for case in report["cases"]] == ["rounding"] * len(CASES)


def test_the_device_is_as_strict_as_a_card():
    checks = Path(__file__).with_name("device_checks.py")
    bed.output_of("python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest", checks)
