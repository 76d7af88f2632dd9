"""`verify` under pipeline, data and expert parallelism, and on Ray."""

import json
import subprocess
import sys

import pytest

from tests.support.traces import toy_json
from tests.verify.split_faults import AT_THE_START, EXTENSION
from tests.verify.test_command import SMALL

pytestmark = pytest.mark.engine

FIRST_MLP = "model.layers.0.mlp"
SECOND_LAYER = "model.layers.1"
SECOND_ATTENTION = "model.layers.1.self_attn"
SECOND_MLP = "model.layers.1.mlp"
EXPERTS = "--enable-expert-parallel"
# Its own network, with nothing but a loopback interface.
OFFLINE = ["unshare", "--map-root-user", "--net"]


def parts_that_are_not_rounding(report):
    assert len(report["parts"]) >= 13, report["summary"]
    return {x["name"]: x["verdict"] for x in report["parts"] if x["verdict"] != "rounding"}


@pytest.mark.thorough
def test_a_pipeline_on_ray_whose_workers_cannot_see_the_drivers_folder(checkpoint, tmp_path):
    if subprocess.run(["env", *OFFLINE, "--mount", "true"], check=False).returncode:
        pytest.skip("unshare cannot make namespaces here")
    command = [*OFFLINE, sys.executable, "-m", "tests.verify.on_ray", checkpoint("qwen3"), tmp_path]
    run = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert run.returncode == 0, (run.stdout + run.stderr)[-6000:]
    found = json.loads((tmp_path / "found.json").read_text())
    sound, faulty = found["sound"], found["faulty"]
    assert found["workers_see_it"] == [False, False]
    assert {sound["verdict"], *sound["parts"].values()} == {"rounding"}, sound["text"]
    wrong = dict.fromkeys((FIRST_MLP, SECOND_LAYER, SECOND_ATTENTION), "bug")
    assert faulty["parts"] == sound["parts"] | wrong, faulty["text"]


# By name: a family, its flags, and by the part to blame the arguments of `plant`.
SPLITS = {
    "pipeline and tensor": (
        "qwen3",
        ["-pp=2", "-tp=2"],
        {
            SECOND_LAYER: ["handover", "", 0, [0, 1]],
            SECOND_MLP: ["projection_not_loaded", SECOND_MLP, 0, [3]],
        },
    ),
    # It calls the placeholders of the other stage's layers.
    "pipeline on the transformers back end": ("llama", ["-pp=2", "--model-impl=transformers"], {}),
    "pipeline with a tower": ("mistral3", ["-pp=2"], {}),
    "data and pipeline": (
        "qwen3",
        ["-dp=2", "-pp=2"],
        {SECOND_MLP: ["too_large", SECOND_MLP, 1, [1]]},
    ),
    "experts and tensor": (
        "qwen3_moe",
        ["-tp=2", EXPERTS],
        {FIRST_MLP: ["experts_swapped", FIRST_MLP, 0, [1]]},
    ),
    "experts and data": (
        "qwen3_moe",
        ["-dp=2", EXPERTS],
        {
            FIRST_MLP: ["experts_swapped", FIRST_MLP, 1, [0]],
            SECOND_ATTENTION: ["too_large", SECOND_ATTENTION, 1, [0]],
        },
    ),
    # Between the attention layers, each rank holds half of the tokens.
    "experts, data and tensor": (
        "deepseek_v3",
        ["-dp=2", "-tp=2", EXPERTS, "--all2all-backend=allgather_reducescatter"],
        {SECOND_MLP: ["experts_swapped", SECOND_MLP, 1, [1]]},
    ),
}


ROUTINE = ("data and pipeline", "faulty")
CASES = [(x, "sound") for x in SPLITS] + [(x, "faulty") for x in SPLITS if SPLITS[x][-1]]


@pytest.mark.usefixtures("_warm_engines")
@pytest.mark.parametrize(
    ("split", "state"),
    [x if x == ROUTINE else pytest.param(*x, marks=pytest.mark.thorough) for x in CASES],
)
def test_a_fault_in_one_worker_is_named(checkpoint, split, state, monkeypatch, tmp_path):
    family, flags, faults = SPLITS[split]
    is_faulty = state == "faulty"
    faults = faults if is_faulty else {}
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv(AT_THE_START, json.dumps(list(faults.values())))
    flags = [*flags, *SMALL, "--enforce-eager", "--dtype=bfloat16"]
    code, report = toy_json(
        "verify", checkpoint(family), *flags, "--worker-extension-cls", EXTENSION
    )
    assert code == is_faulty, report
    assert parts_that_are_not_rounding(report) == dict.fromkeys(faults, "bug"), report["summary"]
