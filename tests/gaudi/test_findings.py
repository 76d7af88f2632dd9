"""Tokens that go astray, coarseness by design, and vllm-gaudi's own deviations."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests.gaudi import bed
from tests.support.checkpoints import write_decoder
from tests.support.inputs import messages, noise_images, random_tokens
from tests.support.traces import toy, toy_json
from vllm_toy import load_trace
from vllm_toy.trace.case_files import load_case

LAYERS = [f"model.layers.{index}.self_attn.attn" for index in range(2)]


def attention(records):
    return [record for record in records if record.stage == "attention"]


def failures(records):
    return [record for record in records if record.failed]


def status(running):
    return running.server.rpc("vllm_toy_status")[0]


def replayed(record):
    return toy_json("check", Path(record.run, record.case))


@pytest.mark.parametrize("how", ["shifted", "dropped"])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_wrong_slot_mapping_is_named_and_hides_no_call(decoder, phase, how):
    fault = f"{phase}_slots_{how}"
    with decoder.recording(fault) as records:
        decoder.server.complete(random_tokens(19, 3), ignore_eos=True, cache_salt=fault)
    misplaced = [record for record in records if record.finding.causes == ("wrong_slot",)]
    assert {(record.layer, record.phase) for record in misplaced} == {(x, phase) for x in LAYERS}
    assert "slot_mapping" in str(misplaced[0].finding)
    # A prefill of 19 tokens and three decode steps, in four heads of two layers.
    assert sum(record.finding.rows for record in attention(records)) == (19 + 3) * 4 * 2


def test_a_bad_write_is_found_in_the_prefill_that_never_reads_it(decoder):
    with decoder.recording("cached_values", LAYERS[1]) as records:
        decoder.server.complete(random_tokens(12, 4), max_tokens=1, cache_salt="write")
    assert bed.bugs(records) == {LAYERS[1]: {"kv_history"}}
    assert "positions 1, 5, 9." in str(failures(records)[0].finding)


@pytest.mark.parametrize("field", ["block_list", "block_usage"])
def test_the_evidence_names_the_field_of_the_metadata(decoder, field):
    with decoder.recording(field) as records:
        decoder.server.complete(random_tokens(19, 5), ignore_eos=True, cache_salt=f"{field} again")
    assert failures(records)
    assert all(field in record.finding.evidence[0] for record in failures(records))


def test_a_step_that_raises_before_the_decoder_drops_no_tokens(decoder):
    before = status(decoder)["skipped"].get("step_failed", 0)
    with decoder.recording("step_raises") as failed:
        decoder.server.complete(random_tokens(20, 13), max_tokens=1, cache_salt="raises")
    with decoder.recording() as later:
        decoder.server.complete(random_tokens(20, 14), ignore_eos=True)
    assert not failed
    assert {record.finding.verdict for record in later} == {"rounding"}
    assert status(decoder)["skipped"]["step_failed"] - before == len(LAYERS)


def test_the_options_of_each_layer_are_those_of_the_beds_transformers(decoder):
    _, report = toy_json("report", decoder.trace)
    assert [layer["notes"] for layer in report["layers"]] == [[], []]


def test_a_chunk_that_the_runner_never_computes_is_a_bug(decoder):
    before = status(decoder)["skipped"].get("no_tokens", 0)
    with decoder.recording("first_chunk_skipped") as records:
        decoder.server.complete(random_tokens(140, 6), max_tokens=1, cache_salt="chunk")
    (failure,) = [record for record in records if record.finding.causes == ("tokens_dropped",)]
    assert "positions 0-127" in str(failure.finding)
    assert status(decoder)["skipped"]["no_tokens"] - before == len(LAYERS)


def test_bfloat16_logits_are_reported_once_and_not_for_each_check(decoder):
    with decoder.recording() as records:
        decoder.server.complete(random_tokens(60, 7), max_tokens=20, ignore_eos=True)
    assert {record.finding.verdict for record in records} == {"rounding"}
    assert max(record.finding.budget_ratio for record in records) <= 1
    assert toy("report", decoder.trace)[1].count("softmax sums to bfloat16") == 1
    assert decoder.server.log.count("softmax sums to bfloat16") == 1


def test_those_checks_do_need_the_allowance(windowed):
    with windowed.recording() as records:
        windowed.server.complete(random_tokens(20, 8), max_tokens=12, ignore_eos=True)
    paths = [Path(record.run, record.tensors) for record in attention(records)]
    cases = [load_case(path) for path in paths]
    assert {case.judge().verdict for case in cases} == {"rounding"}
    strict = [replace(case, spec=replace(case.spec, coarse_by_design=False)) for case in cases]
    assert "precision_loss" in {case.judge().verdict for case in strict}


def test_the_decode_window_in_whole_blocks_is_named_with_the_keys_it_misses(windowed):
    with windowed.recording() as records:
        windowed.server.complete(random_tokens(60, 9), max_tokens=24, ignore_eos=True)
    assert bed.bugs(records) == {LAYERS[1]: {"wrong_keys"}}
    for record in failures(records):
        position = record.finding.worst.row
        first_due = position + 1 - bed.WINDOW
        first_seen = (position // bed.BLOCK_SIZE + 1) * bed.BLOCK_SIZE - bed.WINDOW
        missed = re.search(r"keys? (\d+)(?:-(\d+))? (?:is|are) missed", str(record.finding))
        assert (int(missed[1]), int(missed[2] or missed[1])) == (first_due, first_seen - 1)
        assert "whole blocks" in record.finding.evidence[0]
    code, finding = replayed(next(record for record in records if record.case))
    assert (code, finding["causes"][0]) == (1, "wrong_keys")


def test_a_prefill_after_a_cached_prefix_sees_one_key_too_many(windowed):
    prefix = random_tokens(4 * bed.BLOCK_SIZE, 10)
    windowed.server.complete([*prefix, 30], max_tokens=1)
    with windowed.recording() as records:
        windowed.server.complete(prefix + random_tokens(30, 11), max_tokens=1)
    assert bed.bugs(records) == {LAYERS[1]: {"window_off_by_one"}}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mistral", {"sliding_window": 128}, "window_dropped"),
        ("gemma2", {"sliding_window": 512}, "softcap_dropped"),
    ],
)
def test_what_vllm_gaudi_leaves_out_is_named(checkpoint, tmp_path, family, changes, cause):
    flags = ["--hf-overrides", json.dumps(changes)]
    with bed.shadowed(checkpoint(family), tmp_path, *flags) as running:
        running.server.complete(random_tokens(120, 12), max_tokens=30, ignore_eos=True)
    found = bed.bugs(load_trace(running.trace))
    assert [causes >= {cause} for causes in found.values()] == [True, True]


def test_vision_records_name_their_own_request_and_image(chunked_pixtral):
    """The runner encodes all of a request's images with its first chunk, scheduled or not."""
    running = chunked_pixtral
    sizes = [(224, 144), (64, 192), (256, 112)]

    def image_rows(images, name):
        """For each of the first layer's records: its request, its rows and its image's key."""
        with running.recording() as records:
            running.server.chat(messages(images), max_tokens=1, request_id=name)
        first = [r for r in attention(records) if r.kind == "vision" and ".0." in r.layer]
        assert all(name in record.request for record in first)
        return [(r.finding.rows // 4, {row.source for row in r.parity_rows}) for r in first]

    images = noise_images(20, sizes)
    together = image_rows(images, "together")
    assert [rows for rows, _ in together] == [14 * 9, 4 * 12, 16 * 7]
    # One image comes from the encoder's cache, and so is not encoded again.
    assert [rows for rows, _ in image_rows([images[0], *noise_images(21, sizes[1:2])], "b")] == [48]
    running.server.http.post("/reset_encoder_cache").raise_for_status()
    running.server.http.post("/reset_prefix_cache").raise_for_status()
    assert [image_rows([image], "alone")[0] for image in images] == together
    assert status(running)["errors"] == 0
    assert not status(running)["skipped"]


def test_eager_mode_is_forced_only_where_compiled_blocks_cannot_hold_the_taps(checkpoint, tmp_path):
    def case(toy=(), **arguments):
        settings = {"shadow": str(tmp_path / "trace"), **dict(toy)}
        model = str(checkpoint("mistral"))
        return {"model": model, "additional_config": {"vllm_toy": settings}, **arguments}

    way_out = {"shadow_graphs": False}
    cases = {
        "plain": case(),
        "nothing to check": case(way_out, hf_overrides={"is_causal": False}),
        "--no-toy-shadow-graphs": case(way_out),
        "pooling": case(runner="pooling"),
        "GiB of buffers": case({"shadow_parity": True}, max_num_batched_tokens=2**20),
    }
    path = tmp_path / "cases.json"
    path.write_text(json.dumps(cases))
    log = bed.output_of("python", "-m", "tests.support.configure", path)
    eager = [name for name, built in json.loads(path.read_text()).items() if built["eager"]]
    assert eager == list(cases)[2:]
    lines = [line for line in log.splitlines() if "Shadow mode turns on --enforce-eager" in line]
    assert all(name in line for name, line in zip(eager, lines, strict=True))


@pytest.mark.thorough
def test_longrope_starts_its_positions_again_at_the_original_length(tmp_path):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": 64,
        "short_factor": [1.0] * 16,
        "long_factor": [1 + pair / 4 for pair in range(16)],
    }
    write_decoder(tmp_path / "model", "qwen3", rope_parameters=rope)
    with bed.shadowed(tmp_path / "model", tmp_path) as running:
        with running.recording() as within:
            running.server.complete(random_tokens(40, 0), ignore_eos=True)
        with running.recording() as beyond:
            running.server.complete(random_tokens(90, 1), ignore_eos=True)
    assert {record.finding.verdict for record in within if record.stage == "rope"} == {"rounding"}
    wrong = failures(beyond)
    assert wrong == [record for record in beyond if record.stage == "rope"]
    assert all("off by -64" in str(record.finding) for record in wrong if record.phase == "decode")
