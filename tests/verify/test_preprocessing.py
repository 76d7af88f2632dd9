"""The media workload and the part `preprocessing`, on real engines with planted faults."""

import contextlib
import dataclasses
import json
from unittest import mock

import pytest
import torch
from PIL import Image

import vllm_toy
from tests.support.engines import serve
from tests.support.traces import toy_json
from tests.verify.engines import assert_all_is_rounding, engine
from vllm_toy.reference.decoding import as_displayed
from vllm_toy.verification.workload import media, plan

pytestmark = pytest.mark.engine


def verify_media(llm, *names):
    """Send the built-in requests with media, or only the waves with one of these names."""

    def steps(builder):
        for step in media.media_steps(builder):
            if not names or (isinstance(step, list) and any(x.name in names for x in step)):
                yield step

    with mock.patch.object(plan, "_built_in_steps", steps):
        return vllm_toy.verify(llm)


def assert_blamed(found, cause):
    wrong = [part for part in found.parts if part.verdict == "bug"]
    assert [(x.name, x.finding.causes[0]) for x in wrong] == [("preprocessing", cause)], str(found)


@contextlib.contextmanager
def wrapped(owner, name, fault):
    """Replace a function by `fault`, which gets the sound one first."""
    sound = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **kwargs: fault(sound, *args, **kwargs)):
        yield


def loading(change):
    """Change each picture as vLLM's loader returns it."""
    from vllm.multimodal.media.image import ImageMediaIO

    return wrapped(ImageMediaIO, "_convert_image_mode", lambda f, io, x: change(f(io, x)))


def processing(change):
    """Change the tensors that transformers' processor returns to vLLM."""
    from vllm.multimodal.processing.context import InputProcessingContext

    def call(sound, *args, **kwargs):
        tensors = sound(*args, **kwargs)
        change(tensors)
        return tensors

    return wrapped(InputProcessingContext, "call_hf_processor", call)


def hashing(key):
    """Hash only what `key` makes of each item and of the processor's options."""
    from vllm.multimodal.hasher import MultiModalHasher

    def hash_kwargs(sound, *args, **kwargs):
        return sound(*args, faulty=True, **key(kwargs))

    return wrapped(MultiModalHasher, "hash_kwargs", hash_kwargs)


def only_bytes(kwargs):
    return {k: x.tobytes() if isinstance(x, Image.Image) else x for k, x in kwargs.items()}


def without_options(kwargs):
    return {name: x for name, x in kwargs.items() if name in ("model_id", "image")}


def halve_pixels(tensors):
    if "pixel_values" in tensors:
        tensors["pixel_values"] = tensors["pixel_values"] // 2


def one_second_a_pair(tensors):
    if "second_per_grid_ts" in tensors:
        tensors["second_per_grid_ts"] = torch.ones_like(tensors["second_per_grid_ts"])


@contextlib.contextmanager
def not_turning():
    with (
        mock.patch("vllm.multimodal.media.image.normalize_image", lambda image: image),
        mock.patch("vllm.multimodal.parse.normalize_image", lambda image: image),
    ):
        yield


def blocks_without_media():
    return mock.patch(
        "vllm.v1.core.kv_cache_utils._gen_mm_extra_hash_keys", lambda *args: ([], args[-1])
    )


def shifted_placeholders():
    from vllm.v1.engine.input_processor import InputProcessor

    def process(sound, *args, **kwargs):
        request = sound(*args, **kwargs)
        for feature in request.mm_features or ():
            place = feature.mm_position
            feature.mm_position = dataclasses.replace(place, offset=place.offset + 1)
        return request

    return wrapped(InputProcessor, "process_inputs", process)


PICTURES = ("3 pictures in one request",)
VIDEO = ("a video at half a frame a second",)
CACHED = ("a picture to cache",)
# By name: what plants it, the requests that show it, and its cause.
FAULTS = {
    "not turned": (not_turning, PICTURES, "orientation"),
    "red and blue": (
        lambda: loading(lambda x: Image.merge("RGB", x.split()[::-1])),
        CACHED,
        "channel_order",
    ),
    "no background": (
        lambda: mock.patch("vllm.multimodal.image.rgba_to_rgb", lambda x, _: x.convert("RGB")),
        CACHED,
        "background",
    ),
    "half the size": (lambda: loading(lambda x: x.reduce(2)), CACHED, "media_size"),
    "half as bright": (lambda: processing(halve_pixels), CACHED, "normalisation"),
    "one second a pair": (lambda: processing(one_second_a_pair), VIDEO, "media_timing"),
    "a hash of the bytes": (
        lambda: hashing(only_bytes),
        ("a PIL image", "its bytes in another shape"),
        "stale_cache",
    ),
    "a hash without options": (
        lambda: hashing(without_options),
        (*CACHED, "the picture with other processor options"),
        "stale_cache",
    ),
    "blocks without media": (
        blocks_without_media,
        (*CACHED, "a picture that ends otherwise"),
        "stale_cache",
    ),
    "shifted placeholders": (shifted_placeholders, CACHED, "placeholders"),
}


def part_named(found, name):
    [part] = [part for part in found.parts if part.name == name]
    return part


def assert_every_tensor_passed(found):
    assert_all_is_rounding(found)
    assert "tensors and placeholders" in part_named(found, "preprocessing").finding.evidence[0]
    assert not [gap for gap in found.unchecked if "tensors" in gap.what]


class TestQwen:
    @pytest.fixture(scope="class")
    def llm(self, checkpoint):
        with engine(checkpoint("qwen2_5_vl"), enable_prefix_caching=True) as llm:
            yield llm

    def test_a_sound_engine_passes_and_runs_its_tower_again_in_a_second_run(self, llm):
        first = verify_media(llm)
        assert_every_tensor_passed(first)
        traits = {request.name: request.traits for request in first.requests}
        assert "a cached prefix" in traits["the picture again"]
        assert "chunked prefill" in traits["media across a chunk's edge"]
        again = verify_media(llm, *PICTURES, *VIDEO)
        assert_every_tensor_passed(again)
        assert {x.name for x in again.parts} == {x.name for x in first.parts}

    @pytest.mark.parametrize("name", FAULTS)
    def test_a_fault_is_blamed_on_preprocessing_alone(self, llm, name):
        fault, requests, cause = FAULTS[name]
        with fault():
            assert_blamed(verify_media(llm, *requests), cause)

    def test_a_tower_that_blanks_the_third_picture_is_not_blamed_on_preprocessing(self, llm):
        def blank(sound, pixels, grid_thw):
            rows = sound(pixels, grid_thw=grid_thw)
            sizes = [t * h * w // 4 for t, h, w in grid_thw]
            rows[sum(sizes[:2]) :] = 0
            return rows

        [tower] = llm.apply_model(lambda model: model.visual)
        with wrapped(tower, "forward", blank):
            found = verify_media(llm, *PICTURES)
        assert (found.verdict, part_named(found, "preprocessing").verdict) == ("bug", "rounding")


@pytest.mark.parametrize("on_device", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_another_librarys_rounding_is_blamed_on_nothing(checkpoint, on_device):
    def jitter(tensors):
        for pixels in tensors.get("pixel_values", ()):
            level = 1 if on_device else 1 / 255 / 0.27
            pixels[:, ::3] += (level * (pixels[:, ::3] < 200)).to(pixels.dtype)

    options = {"dtype": "float32", "mm_device_do_normalize": on_device}
    with engine(checkpoint("llava"), **options) as llm, processing(jitter):
        found = verify_media(llm, *PICTURES)
    assert_every_tensor_passed(found)
    assert 0.2 < part_named(found, "preprocessing").finding.budget_ratio < 1


def test_the_engines_own_options_are_applied_first(checkpoint):
    options = {
        "media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}},
        "mm_processor_kwargs": {"size": {"longest_edge": 112}},
    }
    with engine(checkpoint("mistral3"), **options) as llm:
        assert_every_tensor_passed(verify_media(llm, *PICTURES))
        with mock.patch("vllm.multimodal.image.rgba_to_rgb", lambda x, _: as_displayed(x)):
            assert_blamed(verify_media(llm, *PICTURES), "background")


def test_sound(checkpoint):
    def louder(tensors):
        if "input_features" in tensors:
            tensors["input_features"] += 0.05

    with engine(checkpoint("qwen2_audio"), enable_prefix_caching=True) as llm:
        found = verify_media(llm)
        assert_every_tensor_passed(found)
        assert "stereo sound at 44.1 kHz" in [request.name for request in found.requests]
        with processing(louder):
            assert_blamed(verify_media(llm, "2 sounds in one request"), "unexplained")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "family",
    ["llava", "mistral3", "lighton", "pixtral", "gemma3_vision", "qwen3_vl", "audioflamingo3"],
)
def test_other_families_pass(checkpoint, family):
    with engine(checkpoint(family), enable_prefix_caching=True, max_num_batched_tokens=512) as llm:
        assert_every_tensor_passed(verify_media(llm))


@pytest.mark.thorough
def test_a_server_under_stress(checkpoint, tmp_path):
    folder = checkpoint("qwen2_5_vl")
    size = {"shortest_edge": 56**2, "longest_edge": 112**2}
    options = ("--mm-processor-kwargs", json.dumps({"size": size}))
    flags = ("--enforce-eager", "--max-model-len=512", "--enable-prompt-tokens-details")
    with (
        serve(folder, tmp_path / "log", *flags, *options) as server,
        mock.patch.object(plan, "_built_in_steps", media.media_steps),
    ):
        command = ("verify", folder, "--url", server.http.base_url, "--stress")
        code, report = toy_json(*command, *options)
        unaware, other = toy_json(*command)
    verdicts = {part["name"]: part["verdict"] for part in report["parts"]}
    assert (code, verdicts["preprocessing"]) == (0, "rounding"), report
    assert "the video's frames at another rate" in [x["name"] for x in report["requests"]]
    assert (unaware, other["first"]["name"]) == (1, "preprocessing"), other
