"""Gemma 3, whose image tokens see each other: served on the host, and checked in shadow mode."""

import pytest
import torch
import transformers as tf

from tests.engine.compare import greedy
from tests.support.in_process import in_process
from tests.support.inputs import noise_images
from tests.support.traces import blamed, new_records, toy_json
from tests.support.variant_faults import PROBE

WINDOWED = "language_model.model.layers.0.self_attn.attn"
FULL = "language_model.model.layers.1.self_attn.attn"
IMAGE = "<start_of_image>"


@pytest.fixture(scope="module")
def engine(checkpoint, tmp_path_factory):
    """An image is longer than the window, and a step too short for two."""
    trace = tmp_path_factory.mktemp("trace")
    model = checkpoint("gemma3_vision")
    toy = {"replace": False, "shadow": trace, "shadow_budget": "all", "shadow_model": False}
    options = {"max_num_batched_tokens": 64, "max_model_len": 256, "worker_extension_cls": PROBE}
    with in_process(model, toy, block_size=16, **options) as llm:
        yield llm, model, trace


def prompt(text, seed):
    images = noise_images(seed)[: text.count(IMAGE)]
    return {"prompt": text, "multi_modal_data": {"image": images} if images else {}}


@torch.no_grad()
def logprob_error(model, request, output, is_bidirectional=True):
    reference = tf.AutoModelForImageTextToText.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    completion = output.outputs[0]
    tokens = torch.tensor([[*output.prompt_token_ids, *completion.token_ids]])
    inputs = {}
    if request["multi_modal_data"]:
        processor = tf.AutoProcessor.from_pretrained(model).image_processor
        images = processor(request["multi_modal_data"]["image"], return_tensors="pt")
        is_image = (tokens == reference.config.image_token_index) & is_bidirectional
        inputs = {"pixel_values": images.pixel_values, "token_type_ids": is_image.long()}
    logits = reference(tokens, **inputs).logits[0, len(output.prompt_token_ids) - 1 : -1]
    return max(
        abs(got.logprob - float(expected[token]))
        for expected, step in zip(logits.log_softmax(-1), completion.logprobs, strict=True)
        for token, got in step.items()
    )


def test_images_are_served_as_in_transformers_and_pass_every_check(engine):
    llm, model, trace = engine
    requests = [
        prompt(f"This text leaves too little of its step for {IMAGE} and then {IMAGE}, too", 0),
        prompt(f"See {IMAGE}", 1),
        prompt("There is no image in this one.", 2),
    ]
    with new_records(trace) as records:
        first = llm.generate(requests, greedy(6))
        again = llm.generate(requests, greedy(6))
    # The second request's cached prefix ends inside its image.
    start = again[1].num_cached_tokens
    image_token = tf.AutoConfig.from_pretrained(model).image_token_index
    assert again[1].prompt_token_ids[start - 1 : start + 2] == [image_token] * 3
    for request, output in zip(requests * 2, first + again, strict=True):
        assert logprob_error(model, request, output) < 1e-3
    assert logprob_error(model, requests[1], first[1], is_bidirectional=False) > 0.02

    assert not blamed(records)
    for layer in (WINDOWED, FULL):
        checks = [x for x in records if x.layer == layer and x.stage == "attention"]
        in_images = [x for x in checks if "image_mask" not in x.finding.not_exercised]
        assert {x.history for x in in_images} == {"own", "cache"}
        assert {x.phase for x in in_images} == {"prefill"}
        assert {x.phase for x in checks} == {"prefill", "decode"}


def test_planted_faults_are_named_and_reproduce_from_their_case(engine):
    llm, _, trace = engine
    faults = [
        ("images_causal", FULL, "causal_spurious"),
        ("images_causal", WINDOWED, "causal_spurious"),
        ("images_one_short", FULL, "wrong_keys"),
        ("window_dropped", WINDOWED, "window_dropped"),
        ("scale", WINDOWED, "scale"),
        ("lost_write", FULL, "kv_history"),
    ]
    found = []
    for seed, (fault, layer, _) in enumerate(faults, 10):
        llm.collective_rpc("plant", args=(fault, layer))
        with new_records(trace) as records:
            llm.generate(prompt(f"{seed}: {IMAGE} is", seed), greedy(1))
        llm.collective_rpc("unplant")
        ((blamed_layer, (cause,)),) = blamed(records).items()
        found.append((fault, blamed_layer, cause))
        saved = next(record for record in records if record.case)
        code, finding = toy_json("check", f"{saved.run}/{saved.case}")
        assert (code, finding["causes"][0]) == (1, cause), fault
    assert found == faults
