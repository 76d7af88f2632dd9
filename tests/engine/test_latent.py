"""DeepSeek V3's latent attention (MLA) in shadow mode, on the host."""

from collections import Counter

import pytest

from tests.engine.compare import greedy
from tests.support.in_process import in_process
from tests.support.inputs import random_tokens
from tests.support.traces import blamed, new_records, toy_json
from tests.support.variant_faults import PROBE

LAYERS = [f"model.layers.{depth}.self_attn.mla_attn.mla_attn" for depth in range(2)]
HEADS = 4
LENGTHS = (1, 23, 70, 131)
# By fault, its cause.
FAULTS = {
    "scale": "scale",
    "latent_scale_in_decode": "scale",
    "latent_not_causal": "causal_dropped",
    "latent_window": "wrong_keys",
    "latent_lost_write": "kv_history",
    "absorbed_values_off": "unexplained",
    "absorbed_keys_of_next_head": "unexplained",
}


def shadowed(model, trace, **options):
    toy = {"replace": False, "shadow": trace, "shadow_budget": "all", "shadow_model": False}
    sizes = {"max_num_batched_tokens": 48, "max_model_len": 256}
    return in_process(model, toy, worker_extension_cls=PROBE, **sizes, **options)


@pytest.fixture(
    scope="module", params=["bfloat16", pytest.param("float32", marks=pytest.mark.thorough)]
)
def engine(request, checkpoint, tmp_path_factory):
    trace = tmp_path_factory.mktemp("trace")
    with shadowed(checkpoint("deepseek_v3"), trace, dtype=request.param) as llm:
        yield llm, trace


def sound_run(llm, trace):
    """The records of a run with chunks, and of a second one from cached prefixes."""
    prompts = [{"prompt_token_ids": random_tokens(length, length)} for length in LENGTHS]
    with new_records(trace) as records:
        outputs = llm.generate(prompts, greedy(8)) + llm.generate(prompts, greedy(8))
    computed = sum(len(x.prompt_token_ids) - x.num_cached_tokens + 7 for x in outputs)
    for layer in LAYERS:
        checks = [x for x in records if (x.layer, x.stage) == (layer, "attention")]
        assert sum(record.finding.rows for record in checks) == computed * HEADS
        kinds = {(record.phase, record.history) for record in checks}
        assert kinds == {(a, b) for a in ("prefill", "decode") for b in ("own", "cache")}
    return records


def test_every_row_of_a_sound_run_passes(engine):
    records = sound_run(*engine)
    assert not blamed(records)
    stages = Counter(record.stage for record in records)
    assert stages["rope"] == stages["attention"]


def test_a_fault_in_the_rotary_channels_is_named(engine):
    llm, trace = engine
    llm.collective_rpc("plant", args=("decoder_pairing", LAYERS[1].rpartition(".")[0]))
    with new_records(trace) as records:
        llm.generate({"prompt_token_ids": random_tokens(20, 999)}, greedy(2))
    llm.collective_rpc("unplant")
    assert blamed(records) == {LAYERS[1]: {"rope_pairing"}}


def test_planted_faults_are_named_and_reproduce_from_their_case(engine):
    llm, trace = engine
    found = {}
    saved = []
    for seed, fault in enumerate(FAULTS, 1000):
        llm.collective_rpc("plant", args=(fault, LAYERS[1]))
        with new_records(trace) as records:
            llm.generate({"prompt_token_ids": random_tokens(45, seed)}, greedy(3))
        llm.collective_rpc("unplant")
        bugs = [record for record in records if record.finding.verdict == "bug"]
        assert {record.layer for record in bugs} == {LAYERS[1]}, fault
        found[fault] = bugs[0].finding.causes[0]
        saved += [record for record in bugs if record.case]
    assert found == FAULTS
    assert {record.finding.causes[0] for record in saved} >= set(FAULTS.values())
    for record in saved:
        assert toy_json("check", f"{record.run}/{record.case}")[0] == 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "causes"),
    [
        ({"tensor_parallel_size": 2}, set()),
        ({"kv_cache_dtype": "fp8"}, {"kv_quantised"}),
        ({"compilation_config": {"mode": 3}}, set()),
    ],
    ids=["two ranks", "float8 cache", "compiled"],
)
def test_other_modes_pass(checkpoint, tmp_path, options, causes):
    with shadowed(checkpoint("deepseek_v3"), tmp_path, dtype="bfloat16", **options) as llm:
        records = sound_run(llm, tmp_path)
    assert all(record.finding.verdict != "bug" for record in records)
    assert set().union(*blamed(records).values()) == causes
