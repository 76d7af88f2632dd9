"""Which requests with media are planned, and what a server's answers to them show."""

import functools
from dataclasses import replace
from unittest import mock

import pytest

from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.decoding import as_displayed
from vllm_toy.reference.source import Source
from vllm_toy.reference.text import TextOptions
from vllm_toy.verification.exchange import Answer, Depth, Exchange, Limits
from vllm_toy.verification.preprocessing import judge_preprocessing
from vllm_toy.verification.workload import media
from vllm_toy.verification.workload.builder import WorkloadBuilder

ENGINE = Limits(
    1024, max_num_batched_tokens=256, max_media={"image": 4, "video": 1}, text=TextOptions()
)
SERVER = replace(ENGINE, is_server=True)


@pytest.fixture(scope="module")
def qwen(checkpoint):
    return Checkpoint(Source(str(checkpoint("qwen2_5_vl"))))


@pytest.fixture(scope="module")
def plan(qwen):
    def plan(limits):
        steps = list(media.media_steps(WorkloadBuilder(qwen, limits)))
        requests = {x.name: x for step in steps if isinstance(step, list) for x in step}
        return requests, {step.what for step in steps if not isinstance(step, list)}

    return plan


def test_a_server_in_production_gets_no_media(plan):
    assert plan(replace(SERVER, is_gentle=True)) == ({}, {"images", "video"})


def test_what_does_not_fit_one_request_is_listed_and_sent_alone(plan):
    requests, gaps = plan(replace(ENGINE, max_media={"image": 1}))
    assert {"3 pictures in one request", "video"} <= gaps
    rotated, transparent = (requests[f"{n} of 3 pictures"].media[0].open_image() for n in (1, 2))
    assert as_displayed(rotated).size == rotated.size[::-1] == media.ORDINARY_SIZES[0]
    assert transparent.has_transparency_data


def test_a_costly_tower_gets_thin_pictures_and_one_ordinary_one(plan):
    with mock.patch.object(media, "_MOST_PIXEL_VALUES", 0):
        requests, _ = plan(ENGINE)
    sizes = {
        name: [as_displayed(x.open_image()).size for x in request.media]
        for name, request in requests.items()
        if "images" in request.traits and "video" not in request.traits
    }
    assert sizes["3 pictures in one request"] == list(media.THIN_SIZES)
    assert [media.ORDINARY_SIZES[2]] in sizes.values()


def test_a_missing_library_costs_only_its_modality(plan):
    with mock.patch.dict("sys.modules", cv2=None):
        requests, gaps = plan(ENGINE)
    assert "the requests with video" in gaps
    assert "3 pictures in one request" in requests


def test_a_servers_placeholders_and_cache_hits_are_judged(qwen, plan):
    requests, _ = plan(SERVER)
    assert all(x.body and not x.processor_options for x in requests.values() if x.media)
    answer = functools.partial(Answer, generated=(1,), logprobs={})
    first, again, alike = (
        answer(request, request.expected[0])
        for request in map(
            requests.get,
            ("a picture to cache", "the picture again", "a picture that ends otherwise"),
        )
    )

    def judged(*answers):
        judgement, for_the_model = judge_preprocessing(Exchange(qwen, answers))
        is_kept = [x.request.depth != Depth.NONE for x in for_the_model]
        return judgement.parts[-1].finding.causes, is_kept

    assert judged(first, replace(again, num_cached=48), alike) == ((), [True] * 3)
    assert judged(first, replace(alike, num_cached=48)) == (("stale_cache",), [True, False])
    place = first.prompt.index(qwen.placeholder_ids["image"])
    short = replace(first, prompt=first.prompt[:place] + first.prompt[place + 1 :])
    assert judged(short) == (("placeholders",), [False])
