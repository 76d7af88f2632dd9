"""Qwen2.5-VL, Qwen3-VL and SigLIP beside vllm-gaudi's own towers, and every tower's shapes."""

import json

import pytest

from tests.gaudi import bed
from tests.gaudi.test_pixtral import TOLERANCE, distance
from tests.support.checkpoints import SMOLVLM
from tests.support.engines import ROOT, serve
from tests.support.inputs import messages, noise_images
from tests.support.traces import new_records
from tests.support.vision_runs import IMAGES, TEXT, transformers_logprobs
from vllm_toy.demo.inputs import house

KINDS = ["pixtral", "qwen2_5", "qwen3", "idefics"]
QWENS = ["qwen2_5_vl", "qwen3_vl"]


@pytest.fixture(scope="module")
def checks():
    output = bed.output_of("python", "-m", "tests.gaudi.tower_checks", cwd=ROOT)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("kind", KINDS)
def test_features_agree_with_vllm_gaudis(checks, kind):
    assert checks["difference"][kind] < 0.05  # Both round to bfloat16, in different places.


@pytest.mark.parametrize("kind", KINDS)
def test_after_warm_up_only_joining_the_outputs_brings_a_new_shape(checks, kind):
    costs = checks["costs"][kind]
    # Pixtral's models take one tensor for each image. Of 100 requests, 80 have several images.
    assert costs["new"].keys() <= (set() if kind == "pixtral" else {"aten::cat"})
    assert sum(costs["new"].values()) <= 80
    assert costs["reads"] == (100 if kind == "idefics" else 0)  # The tiles' mask.


def test_vllm_gaudis_own_qwen_is_checked_image_by_image(checks):
    layers = [f"tower.blocks.{index}.attn.attn" for index in range(3)]
    assert checks["sound"] == [
        [layer, stage, request, "rounding"]
        for request in "ab"
        for layer in layers
        for stage in ("rope", "attention")
    ]
    bugs = [record[:3] for record in checks["windows ignored"] if record[3] == "bug"]
    assert bugs == [[layers[2], "attention", request] for request in "ab"]


def logprobs(server):
    """Of the likeliest first tokens."""
    options = {"logprobs": True, "top_logprobs": 20, "return_tokens_as_token_ids": True}
    answer = server.chat(messages(IMAGES, TEXT), max_tokens=1, **options)
    first = answer["choices"][0]["logprobs"]["content"][0]
    return {entry["token"]: entry["logprob"] for entry in first["top_logprobs"]}


def vision_verdicts(records):
    return [record.finding.verdict for record in records if record.kind == "vision"]


@pytest.fixture(scope="module", params=QWENS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def theirs(family, checkpoint, tmp_path_factory):
    """Without the replacement: the logprobs, and shadow mode's records."""
    folder = tmp_path_factory.mktemp("theirs")
    flags = ["--toy-shadow", folder / "trace", "--toy-shadow-budget", "all", "--enforce-eager"]
    with (
        bed.serving(checkpoint(family), folder / "log", *flags) as server,
        new_records(folder / "trace") as records,
    ):
        result = logprobs(server)
    return result, records


@pytest.fixture(scope="module")
def ours(family, theirs, checkpoint, tmp_path_factory):
    """Compiled and warmed up."""
    flags = ["--plugin", "vllm_toy", "--max-model-len", 256, "--max-num-seqs", 1]
    variables = {"VLLM_SKIP_WARMUP": "false", "GAUDI_BED_CACHE_GIB": "0.02"}
    log = tmp_path_factory.mktemp("ours") / "log"
    probe = "tests.gaudi.tower_probe.TowerProbe"
    with serve(
        checkpoint(family), log, *flags, launcher=bed.LAUNCHER, probe=probe, **variables
    ) as server:
        server.rpc("watch_tower", "visual")
        yield server


@pytest.mark.thorough
def test_a_server_checks_vllm_gaudis_tower(theirs):
    _, records = theirs
    assert set(vision_verdicts(records)) == {"rounding"}
    vision = {(record.layer, record.stage) for record in records if record.kind == "vision"}
    assert len(vision) == 3 * len(("rope", "attention"))


@pytest.mark.thorough
def test_logprobs_agree_with_vllm_gaudi_and_transformers(ours, theirs, family, checkpoint):
    assert "with its HPU back end" in ours.log
    result = logprobs(ours)
    assert distance(result, theirs[0]) < TOLERANCE
    _, expected = transformers_logprobs(checkpoint(family), family)
    values, tokens = expected[-1].topk(20)
    top = {
        f"token_id:{token}": x for token, x in zip(tokens.tolist(), values.tolist(), strict=True)
    }
    assert distance(result, top) < TOLERANCE


@pytest.mark.thorough
def test_in_a_server_no_image_brings_a_new_shape_or_a_read(ours):
    before = ours.rpc("tower_costs")
    for seed, size in enumerate([(130, 260), (333, 120), (400, 390), (128, 128)]):
        ours.chat(messages(noise_images(seed, [size])), max_tokens=1)
    assert ours.rpc("tower_costs") == before
    assert before[0].keys() <= {"aten::cat"}


@pytest.mark.thorough
def test_gemma_keeps_vllm_gaudis_tower_which_is_checked(checkpoint, tmp_path):
    with bed.shadowed(checkpoint("gemma3_vision"), tmp_path) as running:
        with running.recording() as records:
            logprobs(running.server)
        assert "vllm_toy leaves SigLIP's tower" in running.server.log
    # Three layers, and three images in batches of two and one.
    assert len(vision_verdicts(records)) == 3 * 2
    assert "bug" not in vision_verdicts(records)


@pytest.mark.thorough
def test_smolvlm_sees_a_house_through_our_tower(tmp_path):
    one_tile = ["--mm-processor-kwargs", {"do_image_splitting": False}]
    with bed.serving(
        SMOLVLM,
        tmp_path / "log",
        "--plugin",
        "vllm_toy",
        "--enforce-eager",
        *one_tile,
        GAUDI_BED_CACHE_GIB="0.1",
    ) as server:
        answer = server.chat(messages([house()], "What is in this picture?"), max_tokens=16)
        assert "replaced SigLIP's vision attention" in server.log
    assert "house" in answer["choices"][0]["message"]["content"].lower()
