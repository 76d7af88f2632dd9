"""What the tests of `verify` on real engines share."""

import json

import vllm_toy
from scripts.benchmarks.whole_model.planting import PLANTER, planted
from tests.support.in_process import in_process
from tests.support.inputs import random_tokens

OPTIONS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "max_num_batched_tokens": 160,
    "worker_extension_cls": PLANTER,
}
SHORT = [random_tokens(length, seed=length) for length in (40, 23, 9)]
_FAULTY_ON_A_BED = "model.layers.1.mlp"


def engine(folder, **options):
    return in_process(folder, **OPTIONS | options)


def with_fault(llm, fault, path, prompts=SHORT, rank=None, **options):
    with planted(llm, fault, path, rank) as applies:
        assert applies
        return vllm_toy.verify(llm, prompts, **options)


def wrong_parts(found):
    """By name, each one's likeliest cause."""
    wrong = [part for part in found.parts if part.finding.verdict == "bug"]
    return {part.name: part.finding.causes[0] for part in wrong}


def assert_all_is_rounding(found):
    verdicts = {part.finding.verdict for part in found.parts}
    assert (found.verdict, found.outputs.verdict, verdicts) == (
        "rounding",
        "rounding",
        {"rounding"},
    ), str(found)


def bed_script(folder, model, **options):
    arguments = [folder / "found.json", model, json.dumps(options), _FAULTY_ON_A_BED]
    return ["python", "-m", "tests.verify.on_a_bed", *arguments]


def assert_found_on_a_bed(folder):
    sound, faulty = json.loads((folder / "found.json").read_text())
    assert {sound["verdict"], *sound["parts"].values()} == {"rounding"}, sound["text"]
    assert faulty["parts"] == sound["parts"] | {_FAULTY_ON_A_BED: "bug"}, faulty["text"]
    assert faulty["causes"] == ["gain"]
