import pytest
import torch

from tests.support import gaudi
from tests.support.traces import toy, toy_json
from vllm_toy.cli import doctor, parity
from vllm_toy.compare.parity_cases import CASES
from vllm_toy.compare.parity_suite import why_absent
from vllm_toy.ops import cpu


@pytest.fixture(autouse=True)
def _few_cases(monkeypatch):
    monkeypatch.setattr(parity, "CASES", [case for case in CASES if sum(case.seq_lens) < 700][::3])


def test_two_back_ends_are_compared_through_saved_traces(tmp_path):
    code, out, _ = toy("parity", "--device", "cpu", "--save", tmp_path / "cpu")
    assert (code, f"{len(parity.CASES)} of {len(parity.CASES)} cases" in out) == (0, True)
    with gaudi.standin():
        assert toy("parity", "--device", "cpu", "--save", tmp_path / "hpu")[0] == 0
    code, diff = toy_json("diff", tmp_path / "cpu", tmp_path / "hpu")
    assert (code, len(diff["layers"])) == (0, len(parity.CASES))


def test_a_wrong_or_raising_kernel_fails_the_suite_and_the_diff(tmp_path, monkeypatch):
    toy("parity", "--device", "cpu", "--save", tmp_path / "sound")
    attend = cpu.attend

    def broken(query, key, value, seq_lens, scale):
        if query.dtype == torch.float16:
            raise RuntimeError("no such kernel")
        return attend(query, key, value, [len(query)], scale)

    monkeypatch.setattr(cpu, "attend", broken)
    code, out, _ = toy("parity", "--device", "cpu", "--save", tmp_path / "broken")
    assert (code, "mask_dropped" in out, "raised RuntimeError: no such kernel" in out) == (
        1,
        True,
        True,
    )
    code, diff = toy_json("diff", tmp_path / "sound", tmp_path / "broken")
    assert (code, diff["first_layer"], diff["origin"]) == (1, CASES[0].name, "attention")


@pytest.mark.parametrize("device", ["hpu", "cuda"])
def test_an_absent_device_is_not_a_pass(device, tmp_path):
    if why_absent(device) is None:
        pytest.skip(f"this machine has a {device} device")
    code, out, err = toy("parity", "--device", device, "--save", tmp_path / "trace")
    assert (code, out, "nothing was checked" in err, (tmp_path / "trace").exists()) == (
        3,
        "",
        True,
        False,
    )


def test_doctor_names_the_platform_and_an_allowlist_that_leaves_us_out(monkeypatch):
    code, facts = toy_json("doctor")
    # vLLM 0.26 has no platform without an accelerator, which is a conflict.
    serves = "Unspecified" not in facts["platform"]
    assert serves or facts["versions"]["vllm"].startswith("0.26")
    assert (code == 0) == serves
    assert facts["versions"]["torch"] == torch.__version__.partition("+")[0]
    assert {plugin["group"] for plugin in facts["plugins"] if plugin["name"] == "vllm_toy"} == {
        "platform",
        "general",
    }
    if serves:
        assert facts["backend"].startswith("cuda" if torch.cuda.is_available() else "cpu")
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    code, out, _ = toy("doctor")
    assert (code, "VLLM_PLUGINS leaves out vllm_toy" in out) == (1, True)


@pytest.mark.parametrize(
    ("versions", "problem"),
    [
        ({"vllm": "0.26.0+empty", "vllm_gaudi": "0.26.0", "transformers": "5.16.1"}, None),
        ({"vllm": "0.26.0", "transformers": "5.17.0"}, "transformers 5.17"),
        ({"vllm": "0.35.0", "vllm_gaudi": "0.26.0"}, "position_meshgrid"),
        ({"vllm": "0.30.1"}, "not tested"),
        ({}, "not installed"),
    ],
)
def test_doctor_knows_which_versions_conflict(versions, problem):
    assert [problem in text for text, _ in doctor.version_conflicts(versions)] == [True] * bool(
        problem
    )
