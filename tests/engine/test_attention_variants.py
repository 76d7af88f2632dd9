"""Windows, softcap, sinks, ALiBi and grouped queries: served right, and their faults named."""

import pytest

from tests.engine.compare import assert_greedy_like_transformers, greedy
from tests.support.in_process import in_process
from tests.support.inputs import random_tokens
from tests.support.traces import blamed, new_records, toy_json

LAYER = "model.layers.1.self_attn.attn"
# By family: the layer, and its planted faults with their causes.
FAULTS = {
    "gemma2": (
        LAYER,
        {
            "window_dropped": "window_dropped",
            "window_off_by_one": "window_off_by_one",
            "softcap_dropped": "softcap_dropped",
            "head_order": "gqa_order",
            "lost_write": "kv_history",
        },
    ),
    "granite": (LAYER, {"sinks_dropped": "sinks_dropped", "scale": "scale"}),
    "bloom": (
        "transformer.h.1.self_attention.attn",
        {"alibi_dropped": "alibi_dropped", "block_table": "kv_history"},
    ),
}


@pytest.fixture(scope="module", params=FAULTS)
def engine(request, checkpoint, tmp_path_factory):
    trace, model = tmp_path_factory.mktemp("trace"), checkpoint(request.param)
    toy = {"replace": False, "shadow": trace, "shadow_budget": "all"}
    with in_process(model, toy, max_num_batched_tokens=48, max_model_len=256) as llm:
        yield llm, model, trace, request.param


def test_generation_equals_transformers_and_passes_every_check(engine):
    llm, model, trace, _ = engine
    prompts = [{"prompt_token_ids": random_tokens(length, length)} for length in (1, 23, 70, 131)]
    with new_records(trace) as records:
        assert_greedy_like_transformers(model, llm.generate(prompts, greedy(20)))
        # Again from cached prefixes, of which a window keeps only the end.
        assert_greedy_like_transformers(model, llm.generate(prompts, greedy(20)))
    assert {record.history for record in records} >= {"own", "cache"}
    assert not blamed(records)


def test_planted_faults_are_named_and_reproduce_from_their_case(engine):
    llm, _, trace, family = engine
    layer, faults = FAULTS[family]
    for seed, (fault, cause) in enumerate(faults.items()):
        llm.collective_rpc("plant", args=(fault, layer))
        with new_records(trace) as records:
            llm.generate({"prompt_token_ids": random_tokens(45, 1000 + seed)}, greedy(4))
        llm.collective_rpc("unplant")
        assert blamed(records) == {layer: {cause}}, fault
        saved = next(record for record in records if record.case)
        code, finding = toy_json("check", f"{saved.run}/{saved.case}")
        assert (code, finding["causes"][0], len(finding["head_ratios"])) == (1, cause, 1), fault
        assert finding["worst"]["head"] == saved.finding.worst.head
