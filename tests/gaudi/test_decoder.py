"""Shadow mode on vllm-gaudi's runner, metadata and cache."""

import pytest

from tests.gaudi import bed
from tests.support.inputs import random_tokens

LAYERS = [f"model.layers.{index}.self_attn.attn" for index in range(2)]


def attention_checks(records):
    return [record for record in records if record.stage == "attention"]


def assert_sound_and_complete(records, requests):
    assert not bed.bugs(records)
    covered = {(record.request, record.layer, record.phase) for record in attention_checks(records)}
    assert len(covered) == requests * len(LAYERS) * len(("prefill", "decode"))
    rotated = [record for record in records if record.stage == "rope"]
    assert {(record.request, record.layer, record.phase) for record in rotated} == covered


def test_a_batch_with_chunked_prefill_is_sound(decoder):
    prompts = [random_tokens(length, seed=length) for length in (5, 37, 200)]
    with decoder.recording() as records:
        decoder.server.complete(prompts, ignore_eos=True)
    assert_sound_and_complete(records, len(prompts))


def test_a_cached_prefix_is_read_from_the_cache(decoder):
    prefix = random_tokens(4 * bed.BLOCK_SIZE, seed=1)
    decoder.server.complete([*prefix, 30])
    with decoder.recording() as records:
        decoder.server.complete([*prefix, 31, 32], ignore_eos=True)
    assert_sound_and_complete(records, 1)
    assert {record.history for record in attention_checks(records)} == {"cache"}


def test_a_growing_history_meets_the_device_in_few_shapes(decoder):
    decoder.server.rpc("device_costs")
    decoder.server.complete(random_tokens(3, seed=3), max_tokens=40, ignore_eos=True)
    (costs,) = decoder.server.rpc("device_costs")
    assert costs["shapes"]["aten::index_select"] < 20


@pytest.mark.parametrize(
    ("fault", "layers", "phases", "cause"),
    [
        ("cached_values", LAYERS[1:], {"prefill", "decode"}, "kv_history"),
        ("scale", LAYERS[1:], {"prefill", "decode"}, "scale"),
        ("mask", LAYERS[1:], {"prefill"}, "causal_dropped"),
        ("rope_scaling_dropped", LAYERS, {"prefill", "decode"}, "rope_scaling"),
        ("block_list", LAYERS, {"decode"}, "kv_history"),
        ("block_usage", LAYERS, {"decode"}, "wrong_keys"),
    ],
)
def test_a_planted_fault_is_caught_and_named(decoder, fault, layers, phases, cause):
    prompt = random_tokens(bed.BLOCK_SIZE + 3, seed=2)
    with decoder.recording(fault, LAYERS[1]) as records:
        # The salt keeps what the fault wrote out of other tests' prefixes.
        decoder.server.complete(prompt, max_tokens=8, ignore_eos=True, cache_salt=fault)
    assert bed.bugs(records) == {layer: {cause} for layer in layers}
    assert {record.phase for record in records if record.finding.verdict == "bug"} == phases


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("variables", "fact", "least"),
    [
        ({"VLLM_CONTIGUOUS_PA": "true", "VLLM_DEFRAG": "false"}, "contiguous", 1),
        ({"VLLM_CONTIGUOUS_PA": "true", "VLLM_DEFRAG_THRESHOLD": "1"}, "moved_blocks", 1),
        ({"VLLM_MERGED_PREFILL": "true"}, "merged", 1),
        ({"VLLM_PROMPT_BS_BUCKET_MAX": "4"}, "prefill_batch", 4),
    ],
    ids=["contiguous", "defragmenting", "merged_prefill", "batched_prefill"],
)
def test_the_runners_other_modes_are_sound(checkpoint, tmp_path, variables, fact, least):
    prompts = [random_tokens(length, seed=length) for length in (150, 90, 37, 21)]
    flags = ["--block-size", bed.BLOCK_SIZE]
    with bed.shadowed(checkpoint("mistral"), tmp_path, *flags, **variables) as running:
        with running.recording() as records:
            for salt in ("first", "second"):  # The second round gets blocks beyond the first's.
                running.server.complete(prompts, max_tokens=8, ignore_eos=True, cache_salt=salt)
        (facts,) = running.server.rpc("runner_facts")
    assert facts[fact] >= least
    assert_sound_and_complete(records, 2 * len(prompts))
