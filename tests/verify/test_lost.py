"""What a run loses bars a pass, and an error of ours costs nothing that was found."""

import resource
from unittest import mock

import pytest

import vllm_toy
from scripts.benchmarks.whole_model.planting import planted
from tests.verify.engines import SHORT, engine, with_fault, wrong_parts
from vllm_toy.integration import recording
from vllm_toy.oracle.modules.examination import Examination
from vllm_toy.reference import module_map
from vllm_toy.reference.noise import Noise
from vllm_toy.trace.recording import Recording

pytestmark = pytest.mark.engine

FIRST = "model.layers.0.mlp"
SECOND = "model.layers.1.mlp"
OURS = "vllm_toy hit an error of its own (KeyError"


@pytest.fixture(scope="module")
def llm(checkpoint):
    with engine(checkpoint("qwen3")) as llm:
        yield llm


def failing(owner, name, when):
    sound = getattr(owner, name)

    def wrapper(*args, **kwargs):
        if when(*args):
            raise KeyError(name)
        return sound(*args, **kwargs)

    return mock.patch.object(owner, name, wrapper)


@pytest.mark.parametrize("room", [0, 2**16])
def test_a_recording_without_room_does_not_pass_or_end_the_engine(llm, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    step = recording.Recorder._end_step

    def without_room(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            step(self)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with mock.patch.object(recording.Recorder, "_end_step", without_room):
        found = vllm_toy.verify(llm, SHORT)
    assert (found.verdict, found.outputs.verdict) == ("unchecked", "rounding")
    assert "TMPDIR" in str(found)


def test_an_unknown_runner_does_not_pass(llm):
    with mock.patch.object(recording, "runner_for", return_value=None):
        found = vllm_toy.verify(llm, SHORT[2:])
    assert (found.verdict, found.outputs.verdict) == ("unchecked", "rounding")
    assert {part.verdict for part in found.parts if part.is_in_the_model} == {"unchecked"}


def test_layers_that_do_not_line_up_do_not_pass(llm):
    with mock.patch.object(module_map, "_match", return_value={}):
        found = vllm_toy.verify(llm, SHORT[2:])
    assert (found.verdict, found.outputs.verdict) == ("unchecked", "rounding")
    assert "do not line up" in str(found)


def test_an_error_in_the_pass_keeps_the_outputs_and_the_earlier_parts(llm):
    with failing(Recording, "stretches", lambda _self, module, *_: module == SECOND):
        sound = vllm_toy.verify(llm, SHORT[1:])
        faulty = with_fault(llm, "undivided", FIRST, SHORT[1:])
    assert (sound.verdict, sound.outputs.verdict) == ("unchecked", "rounding")
    assert 0 < sound.parts_checked < len(sound.parts)
    assert OURS in str(sound)
    assert "transformers cannot" not in str(sound)
    assert (faulty.outputs.verdict, wrong_parts(faulty)) == ("bug", {FIRST: "gain"})


def test_an_error_in_one_requests_noise_keeps_the_other_requests(llm):
    with failing(Noise, "disturb", lambda noise, x, _: x.ndim == 3 and x.shape[1] > len(SHORT[0])):
        sound = vllm_toy.verify(llm, [SHORT[0], SHORT[2]])
        faulty = with_fault(llm, "undivided", FIRST, [SHORT[0], SHORT[2]])
    assert (sound.verdict, len(sound.requests), OURS in str(sound)) == ("unchecked", 1, True)
    assert (faulty.outputs.verdict, wrong_parts(faulty)) == ("bug", {FIRST: "gain"})


def test_an_error_in_one_second_look_keeps_the_other_parts(llm):
    with (
        failing(Examination, "run", lambda examination, *_: examination.spec.part == FIRST),
        planted(llm, "too_large", FIRST),
    ):
        alone = vllm_toy.verify(llm, SHORT[1:])
        found = with_fault(llm, "too_large", SECOND, SHORT[1:])
    assert (alone.verdict, OURS in str(alone)) == ("unchecked", True)
    assert wrong_parts(found) == {SECOND: "gain"}


def test_an_error_in_the_models_code_is_transformers(llm):
    from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

    with mock.patch.object(Qwen3MLP, "act_fn", property(lambda _: None), create=True):
        found = vllm_toy.verify(llm, SHORT[2:])
    assert (found.verdict, "transformers cannot run it" in str(found)) == ("unchecked", True)
