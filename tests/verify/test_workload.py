import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image

from vllm_toy.errors import InputError
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.source import Source
from vllm_toy.verification.exchange import Answer, Limits, Request, Watchdog
from vllm_toy.verification.traits import Trait, traits_of
from vllm_toy.verification.workload.plan import build_workload

USUAL = Limits(2048, max_num_batched_tokens=8192)
WITH_IMAGES = Limits(2048, max_media={"image": 4})
PICTURE = Image.new("RGB", (60, 30), "red")


@pytest.fixture(scope="module")
def model(checkpoint):
    return functools.cache(lambda family: Checkpoint(Source(str(checkpoint(family)))))


def requests_of(workload):
    return [request for wave in workload.waves for request in wave]


def having(workload, trait):
    return [request for request in requests_of(workload) if trait in request.traits]


def gaps_of(workload):
    return {gap.what: gap.why for gap in workload.left_out}


def test_the_quick_one_reaches_the_edges_with_few_tokens(model):
    requests = requests_of(build_workload(model("llama"), USUAL, quick=True))
    assert {1, 15, 16, 17, 128, 129} <= {len(request.prompt) for request in requests}
    assert sum(request.max_tokens for request in requests) >= 80
    assert sum(len(request.prompt) + request.max_tokens for request in requests) < 900


def test_two_runs_have_the_same_tokens_and_no_salt_in_common(model):
    first, second = (requests_of(build_workload(model("llama"), USUAL)) for _ in range(2))
    assert [request.prompt for request in first] == [request.prompt for request in second]
    assert not {request.salt for request in first} & {request.salt for request in second}


@settings(max_examples=40, phases=[Phase.generate])
@given(
    limits=st.builds(
        Limits,
        max_model_len=st.integers(4, 700),
        block_size=st.sampled_from([1, 8, 16, 64, 128, 272]),
        max_num_batched_tokens=st.none() | st.integers(8, 800),
        has_chunked_prefill=st.booleans(),
        max_num_seqs=st.sampled_from([1, 2, 3, 4, 9, 300]),
        is_gentle=st.booleans(),
        can_interrupt=st.booleans(),
        num_drafts=st.sampled_from([0, 3, 12]),
        has_connector=st.booleans(),
        takes_embeddings=st.booleans(),
        has_prefix_cache=st.booleans(),
        edges=st.sampled_from([(), (1, 2, 4, 8), (8, 24, 512)]),
    ),
    family=st.sampled_from(["gemma3", "mistral"]),
)
def test_under_any_limits_a_path_is_taken_or_listed(model, limits, family):
    workload = build_workload(model(family), limits)
    requests = requests_of(workload)
    assert len({request.name for request in requests}) == len(requests)
    for request in requests:
        assert (
            0
            < len(request.prompt)
            < len(request.prompt) + request.max_tokens
            <= limits.max_model_len
        )
    by_length = Trait.PAST_THE_WINDOW if family == "gemma3" else Trait.PAST_THE_ORIGINAL_CONTEXT
    paths = [Trait.CACHED_PREFIX, Trait.CHUNKING, Trait.ONE_TOKEN, Trait.PREEMPTION, by_length]
    paths += [Trait.CONNECTOR] * limits.has_connector + [Trait.EMBEDDINGS] * limits.takes_embeddings
    for trait in paths:
        assert bool(having(workload, trait)) != (trait in gaps_of(workload)), trait
    for request in having(workload, by_length):
        assert len(request.prompt) + request.max_tokens - 1 > (24 if family == "gemma3" else 256)
    for wave in workload.waves:
        before = 0  # Tokens of the first step.
        for place, request in enumerate(wave):
            room = (limits.max_num_batched_tokens or 0) - before
            if Trait.CHUNKING in request.traits and len(request.prompt) <= before + room:
                assert (place < limits.max_num_seqs, 0 < room < len(request.prompt)) == (True, True)
            before += len(request.prompt)
    for second in having(workload, Trait.CACHED_PREFIX):
        first = next(x for x in requests if x.salt == second.salt)
        assert (first is not second, second.scores_prompt) == (True, False)
        assert first.prompt[: limits.block_size] == second.prompt[: limits.block_size]
    if limits.is_gentle:
        assert max(len(request.prompt) for request in requests) < 256


def test_a_full_step_has_the_widest_batch_and_ends_inside_a_prompt(model):
    limits = Limits(32768, max_num_batched_tokens=8192, samples_long_prompts=True)
    workload = build_workload(model("llama"), limits)
    wave = having(workload, Trait.WIDE_BATCH)
    [chunked] = having(workload, Trait.CHUNKING)
    assert wave.index(chunked) == limits.max_num_seqs - 2
    assert 0 < 8192 - sum(len(x.prompt) for x in wave[:254]) < len(chunked.prompt)
    assert len(wave[0].prompt) > 2048
    assert any(what.startswith("requests of over 2,6") for what in gaps_of(workload))


def test_a_step_that_is_too_large_to_fill_is_listed_with_the_flag_that_reaches_it(model):
    workload = build_workload(model("llama"), Limits(2**17, max_num_batched_tokens=2**16))
    assert "--max-num-batched-tokens" in gaps_of(workload)[Trait.CHUNKING]


def test_with_a_connector_no_block_is_that_of_an_earlier_run(model):
    limits = replace(USUAL, has_connector=True)
    runs = [having(build_workload(model("llama"), limits), Trait.CONNECTOR) for _ in range(3)]
    assert len({request.prompt[:16] for [request] in runs}) > 1


def test_one_long_request_passes_every_threshold(model):
    workload = build_workload(
        model("mistral"), Limits(2048, max_num_batched_tokens=300), quick=True
    )
    [long] = having(workload, Trait.CHUNKING)
    assert having(workload, Trait.PAST_THE_ORIGINAL_CONTEXT) == [long]


def test_a_prompt_that_is_too_long_to_score_is_listed(model):
    workload = build_workload(model("llama"), USUAL, [[5] * 1000, [5] * 2000])
    assert [request.scores_prompt for request in requests_of(workload)] == [True, False]
    assert list(gaps_of(workload))[-1] == "the logprobs within the prompt of 'prompt 2'"


def test_paths_that_the_users_prompts_miss_are_listed(model):
    gaps = gaps_of(build_workload(model("gemma3"), USUAL, [[5] * 3]))
    assert {Trait.BATCHING, Trait.CACHED_PREFIX, Trait.PAST_THE_WINDOW} <= set(gaps)
    assert Trait.PAST_THE_WINDOW not in gaps_of(build_workload(model("gemma3"), USUAL, [[5] * 30]))


def test_a_prompts_max_tokens_is_used(model):
    workload = build_workload(model("llama"), USUAL, {"prompt": "Hello", "max_tokens": 99})
    assert [request.max_tokens for request in requests_of(workload)] == [99]


def test_a_prefix_counts_as_cached_only_if_it_was(model):
    [request] = having(build_workload(model("llama"), USUAL, quick=True), Trait.CACHED_PREFIX)
    missed, hit = (Answer(request, request.prompt, (5,), {}, cached) for cached in (0, 32))
    assert Trait.CACHED_PREFIX not in traits_of(missed)
    assert Trait.CACHED_PREFIX in traits_of(hit)


def test_a_vision_model_gets_two_unequal_images_alone(model):
    workload = build_workload(model("llava"), WITH_IMAGES, quick=True)
    [request] = workload.waves[-1]
    assert request.prompt.count("[IMG]") == len({x.open_image().size for x in request.media}) == 2
    placeholder = model("llava").config.image_token_id
    assert not any(placeholder in text.prompt for text in requests_of(workload)[:-1])


@pytest.mark.parametrize(
    ("limits", "what"),
    [
        (Limits(2048), Trait.IMAGES),
        (Limits(100, max_media={"image": 2}), "1 of 3 pictures"),
        (Limits(2048, max_media={"image": 1}), "3 pictures in one request"),
    ],
)
def test_images_that_do_not_fit_are_listed(model, limits, what):
    assert what in gaps_of(build_workload(model("llava"), limits))


def test_prompts_replace_the_built_in_ones_unless_both_are_asked_for(model):
    prompts = ["Hello", [7, 8], {"prompt_token_ids": [9]}, {"prompt_embeds": torch.ones(2, 4)}]
    workload = build_workload(model("llama"), USUAL, prompts)
    hello = tuple(model("llama").tokenizer.encode("Hello"))
    assert [[request.prompt for request in wave] for wave in workload.waves] == [
        [hello, (7, 8), (9,)]
    ]
    assert "embeddings" in gaps_of(workload)["prompt 4"]
    both = build_workload(model("llama"), USUAL, prompts, also_built_in=True)
    assert len(both.waves) == len(build_workload(model("llama"), USUAL).waves) + 1


@pytest.mark.parametrize("prompt", ["Hello", [7, 8], {"prompt": "Hello"}])
def test_one_prompt_needs_no_list(model, prompt):
    assert len(requests_of(build_workload(model("llama"), USUAL, prompt))) == 1


def test_each_of_the_users_images_goes_alone(model):
    prompt = {"prompt": "[IMG]What?", "multi_modal_data": {"image": PICTURE}}
    workload = build_workload(model("llava"), WITH_IMAGES, [prompt, "Hi"], [PICTURE])
    assert [[len(request.media) for request in wave] for wave in workload.waves] == [[1], [0], [1]]


@pytest.mark.parametrize(
    ("prompts", "images", "message"),
    [
        ([], [], "no prompts"),
        ([[]], [], "prompt 1 is empty"),
        (["fine", [320]], [], "prompt 2 has the token 320"),
        (["caf\udce9"], [], "not valid Unicode"),
        ([[1.5]], [], "neither text nor"),
        ([{"text": "Hello"}], [], "neither text nor"),
        ([[5] * 2048], [], "2,048 tokens.*--max-model-len"),
        ([{"prompt": "a", "max_tokens": 2048}], [], "its max_tokens of 2,048"),
        ([{"prompt": "a", "best_of": 2}], [], "prompt 1 sets best_of"),
        (None, [PICTURE], "reads no images"),
    ],
)
def test_bad_prompts_are_refused_by_number(model, prompts, images, message):
    with pytest.raises(InputError, match=message):
        build_workload(model("llama"), USUAL, prompts, images)


@pytest.mark.parametrize(
    ("context", "length", "max_tokens"),
    [(32768, 32768, 8), (39998, 39998, 2), (39999, 39992, 8), (40000, 39992, 8)],
)
def test_a_long_context_goes_last_and_is_followed_by_decoding(model, context, length, max_tokens):
    [request] = build_workload(model("llama"), Limits(40000), context=context).waves[-1]
    assert (len(request.prompt), request.max_tokens) == (length, max_tokens)
    assert not request.scores_prompt


@pytest.mark.parametrize("context", [2049, 0, 1.5, True])
def test_a_context_that_cannot_be_sent_is_refused(model, context):
    with pytest.raises(InputError, match="context"):
        build_workload(model("llama"), USUAL, context=context)


def test_a_long_prefill_gets_time_for_its_attention_and_also_as_the_first_request():
    short, long, longer = (Request("a", (1,) * (x - 1), 1, "") for x in (100, 2**15, 2**16))
    watchdog = Watchdog(timeout=10)
    assert (watchdog.allow([short]), watchdog.allow([long]) > 100) == (10, True)
    watchdog.learn([Answer(short, short.prompt, (1,), {})], seconds=1)
    assert watchdog.allow([longer]) - 10 == pytest.approx(4 * (watchdog.allow([long]) - 10))
