"""`vllm-toy report --request`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import shadows
from tests.support.traces import toy, toy_json
from tests.trace import passes, samples
from vllm_toy.results.request_ids import RequestFilter, client_id
from vllm_toy.trace.parts import PartList

HEX = "9f3a61b07c2d45e8"
SOUND = "cmpl-job-0-0123abcd"
WRONG_LAYER = "cmpl-job-1-0-4567abcd"
WRONG_PART = "1_chatcmpl-job_1-89abcdef"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trace")
    recorder = shadows.recorder(folder, samples.LAYERS)
    checks = [(SOUND, layer, None) for layer in range(3)]
    checks += [(WRONG_LAYER, 1, "scale"), ("7-00000000", 0, None), ("cmpl-7-0-00000001", 0, None)]
    for request, layer, fault in checks:
        case = samples.case(fault)
        recorder.add(samples.record(case, layer, request=request), case)
    recorder.writer.write_parts(PartList("by_part", passes.PARTS))
    wrong = passes.failure("layers.2.mlp", request=WRONG_PART)
    passes.add_pass(recorder, [wrong], requests=[SOUND, WRONG_PART, WRONG_PART])
    passes.add_pass(recorder, requests=["cmpl-lora-0-00000002", "8-00000003"], skipped={"lora": 1})
    return folder


@pytest.mark.parametrize("name", ["cmpl-job", "job", SOUND])
def test_a_sound_request_passes_beside_others_bugs(trace, name):
    code, report = toy_json("report", trace, "--request", name)
    assert (code, report["checks"], report["request"]["engine_ids"]) == (0, 3, [SOUND])
    assert {(part["rows"], part["verdict"]) for part in report["parts"]} == {(1, "rounding")}
    assert max(part["budget_ratio"] for part in report["parts"]) < 1
    assert any("The trace as a whole has failures" in line for line in report["left_out"])


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("cmpl-job-1", 1, "A bug in layers.1 (scale)."),
        ("chatcmpl-job_1", 1, "The first wrong part is layers.2.mlp"),
        ("chatcmpl-job", 3, "No check of request chatcmpl-job."),
        ("cmpl-jo", 3, "No check of request"),
        ("cmpl-lora", 3, "Nothing was checked."),
        ("cmpl-7", 3, "Only 1 of 3 layers"),
        ("7", 2, "could be any of these requests: 7, cmpl-7."),
        ("", 2, "cannot be empty"),
        ("\x1b[2J", 3, "\\x1b[2J"),
    ],
)
def test_a_request_has_its_own_verdict(trace, name, code, words):
    found, out, err = toy("report", trace, "--request", name)
    assert (found, words in (out + err).splitlines()[-1]) == (code, True)


@pytest.mark.parametrize(
    ("given_to_engine", "seen"),
    [
        ("12", "12"),
        ("my-id-3", "my-id-3"),
        (f"cmpl-{HEX}-11", f"cmpl-{HEX}"),
        (f"chatcmpl-{HEX}", f"chatcmpl-{HEX}"),
        (f"chatcmpl-{HEX}_2", f"chatcmpl-{HEX}"),
        (f"resp_{HEX}_1", f"resp_{HEX}"),
        (f"cmpl-{HEX}-0-{HEX}-beam-3", f"cmpl-{HEX}"),
    ],
)
def test_the_forms_of_an_id(given_to_engine, seen):
    assert client_id(f"{given_to_engine}-0123abcd") == client_id(given_to_engine) == seen


def test_vllms_own_ids_are_understood():
    from vllm import SamplingParams
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.parallel_sampling import ParentRequest

    class Request:
        external_req_id = None
        params = SamplingParams(n=2)

    for name, seen in (("3", "3"), (f"cmpl-{HEX}-0", f"cmpl-{HEX}"), ("chatcmpl-a", "chatcmpl-a")):
        request = Request()
        request.request_id = name
        InputProcessor.assign_request_id(request)
        child, _ = ParentRequest(request).get_child_info(1)
        assert len({name, request.request_id, child}) == 3
        assert client_id(request.request_id) == client_id(child) == seen


BASES = st.lists(st.sampled_from(["a", "0", "1", "-", "_", "-0", "_1"]), min_size=1).map("".join)


@given(BASES, st.sampled_from(["", "-0", "_1", "0", "-89abcdef"]), st.booleans(), st.booleans())
def test_an_id_matches_its_own_request_and_no_other(base, more, is_chat, is_sample):
    prefix, index = ("chatcmpl-", "") if is_chat else ("cmpl-", "-0")
    names = (base, base + more)
    for wanted in names:
        for name in names:
            engine_id = f"{'2_' * is_sample}{prefix}{name}{index}-0123abcd"
            assert (engine_id in RequestFilter(prefix + wanted)) == (name == wanted)
