"""Shadow mode inside vllm-gaudi's compiled regions, against an engine without it."""

import contextlib
from typing import NamedTuple

import pytest

from tests.beds.whole_model import assert_every_part_sound_by_path
from tests.gaudi import bed
from tests.support.inputs import messages, noise_images, random_tokens
from vllm_toy.settings import DEFAULT_BUDGET

LAYERS = [f"model.layers.{index}.self_attn.attn" for index in range(2)]
FLAGS = ("--block-size", bed.BLOCK_SIZE, "--max-num-batched-tokens", 128)
HEADS = 4
# More than a graph keeps of a call, unless it keeps all.
LONG = 100


class Outcome(NamedTuple):
    answers: list
    graphs: list
    reads: int


def workload(server):
    """One request at a time, so that every engine meets the same shapes."""
    server.rpc("device_costs")
    answers = []
    for length in (LONG, 12):
        prompt = random_tokens(length, seed=length)
        answer = server.complete(prompt, max_tokens=6, ignore_eos=True, logprobs=5)
        answers.append(answer["choices"][0]["logprobs"])
    return Outcome(answers, server.rpc("graphs")[0], server.rpc("device_costs")[0]["reads"])


def attention(records):
    return [record for record in records if record.stage == "attention"]


def status(running):
    running.server.rpc("vllm_toy_flush")
    return running.server.rpc("vllm_toy_status")[0]


@pytest.fixture(scope="module")
def stock(checkpoint, tmp_path_factory):
    log = tmp_path_factory.mktemp("stock") / "log"
    with bed.serving(checkpoint("mistral"), log, *FLAGS) as server:
        return workload(server)


class Compiled(NamedTuple):
    running: bed.Shadowed
    outcome: Outcome  # Of its first requests.
    records: list


@contextlib.contextmanager
def compiled(model, folder, budget, **variables):
    flags = [*FLAGS, "--toy-shadow-model", "--toy-shadow-requests", 1]
    with bed.shadowed(model, folder, *flags, graphs=True, budget=budget, **variables) as running:
        with running.recording() as records:
            outcome = workload(running.server)
            running.server.rpc("vllm_toy_flush")
        yield Compiled(running, outcome, records)


@pytest.fixture(scope="module")
def sampled(checkpoint, tmp_path_factory):
    with compiled(checkpoint("mistral"), tmp_path_factory.mktemp("sampled"), DEFAULT_BUDGET) as x:
        yield x


@pytest.fixture(scope="module")
def everything(checkpoint, tmp_path_factory):
    with compiled(checkpoint("mistral"), tmp_path_factory.mktemp("everything"), "all") as x:
        yield x


@pytest.fixture(params=["sampled", pytest.param("everything", marks=pytest.mark.thorough)])
def either(request):
    return request.getfixturevalue(request.param)


def test_tokens_and_logprobs_are_the_same(stock, either):
    assert either.outcome.answers == stock.answers


def test_no_graph_is_broken_or_compiled_again(stock, either):
    def counts(outcome):
        return [(len(graph["recipes"]), graph["runs"]) for graph in outcome.graphs]

    assert counts(either.outcome) == counts(stock)
    tapped = [graph["code"] for graph in either.outcome.graphs if "gathered" in graph["code"]]
    assert len(tapped) >= 2  # For prefill and for decode.
    assert all("qkv_proj" in code and "down_proj" in code for code in tapped)
    assert "turns on --enforce-eager" not in either.running.server.log


def test_sampled_checks_never_wait_for_the_device(stock, sampled):
    assert attention(sampled.records)
    assert sampled.outcome.reads == stock.reads


def test_every_layer_is_checked_under_its_plain_name(either):
    checks = attention(either.records)
    covered = {(record.layer, record.phase) for record in checks}
    assert covered == {(layer, phase) for layer in LAYERS for phase in ("prefill", "decode")}
    assert not bed.bugs(either.records)
    counters = status(either.running)
    assert (counters["errors"], counters["skipped"]) == (0, {})
    assert_every_part_sound_by_path(either.running.trace, counters)


def test_a_long_prompt_has_its_history_from_the_cache(sampled):
    assert attention(sampled.records)[0].history == "cache"


def test_rows_of_a_full_check_that_do_not_fit_are_counted(sampled):
    running = sampled.running
    with running.recording() as records:
        asking = {"vllm_xargs": {"vllm_toy_check": 1}, "request_id": "asking"}
        running.server.complete(random_tokens(LONG, 1), max_tokens=3, ignore_eos=True, **asking)
        counters = status(running)
    assert (counters["errors"], counters["skipped"]) == (0, {"no_room": len(LAYERS)})
    rows = [record.finding.rows for record in attention(records) if "asking" in record.request]
    assert sum(rows) == (32 + 2) * HEADS * len(LAYERS)
    assert not bed.bugs(records)


@pytest.mark.thorough
def test_a_budget_of_all_keeps_every_token(everything):
    assert {record.history for record in attention(everything.records)} == {"own"}
    rows = sum(record.finding.rows for record in attention(everything.records))
    assert rows == (LONG + 5 + 12 + 5) * HEADS * len(LAYERS)


@pytest.mark.thorough
def test_padded_batches_and_chunks_are_sound(everything):
    running = everything.running
    prompts = [random_tokens(length, seed=length) for length in (5, 37, 200)]
    with running.recording() as records:
        running.server.complete(prompts, ignore_eos=True)
    assert not bed.bugs(records)
    rows = sum(record.finding.rows for record in attention(records))
    assert rows == (5 + 37 + 200 + 3 * 3) * HEADS * len(LAYERS)


def first_bugs(running, fault):
    for attempt in range(20):
        with running.recording(fault, LAYERS[0]) as records:
            prompt = random_tokens(12, seed=attempt)
            running.server.complete(prompt, max_tokens=10, ignore_eos=True, cache_salt=fault)
            running.server.rpc("vllm_toy_flush")
        found = [record for record in attention(records) if record.finding.verdict == "bug"]
        if found:
            return found
    return []


def test_a_fault_that_is_only_in_the_compiled_code_is_named(either):
    found = first_bugs(either.running, "miscompiled_scale")
    assert {(record.phase, record.finding.causes[0]) for record in found} == {("decode", "scale")}


@pytest.mark.thorough
def test_the_metadata_is_that_which_the_compiled_code_got(everything):
    found = first_bugs(everything.running, "block_usage")
    assert found
    assert all("block_usage" in record.finding.evidence[0] for record in found)
    found = first_bugs(everything.running, "decode_slots_shifted")
    assert ("wrong_slot",) in {record.finding.causes for record in found}


@pytest.mark.thorough
def test_after_warm_up_no_request_compiles_a_layer(checkpoint, tmp_path):
    flags = ["--max-model-len", 256, "--max-num-seqs", 2]
    options = {"graphs": True, "budget": DEFAULT_BUDGET, "VLLM_SKIP_WARMUP": "false"}

    def tapped(server):
        return [
            graph["recipes"] for graph in server.rpc("graphs")[0] if "gathered" in graph["code"]
        ]

    with bed.shadowed(checkpoint("mistral"), tmp_path, *flags, **options) as running:
        warmed = tapped(running.server)
        with running.recording() as records:
            workload(running.server)
            running.server.rpc("vllm_toy_flush")
        assert tapped(running.server) == warmed != []
    assert attention(records)
    assert not bed.bugs(records)


@pytest.mark.thorough
def test_a_model_that_is_compiled_as_a_whole(checkpoint, tmp_path):
    variables = {"VLLM_T_COMPILE_REGIONAL_COMPILATION": "false"}
    with compiled(checkpoint("mistral"), tmp_path, "all", **variables) as whole:
        assert whole.running.server.rpc("compiled_modules") == [[]]
    assert any("gathered" in graph["code"] for graph in whole.outcome.graphs)
    rows = sum(record.finding.rows for record in attention(whole.records))
    assert (rows, bed.bugs(whole.records)) == ((LONG + 5 + 12 + 5) * HEADS * len(LAYERS), {})


@pytest.mark.thorough
def test_a_tower_stays_uncompiled_and_checked_beside_a_compiled_decoder(checkpoint, tmp_path):
    with bed.shadowed(checkpoint("pixtral"), tmp_path, *FLAGS, graphs=True) as running:
        with running.recording() as records:
            answer = running.server.chat(messages(noise_images(0, [(128, 144)])), max_tokens=1)
        (modules,) = running.server.rpc("compiled_modules")
        assert running.server.log.count("leaves the vision tower uncompiled") == 1
    assert any(name.startswith("language_model.model.layers.") for name in modules)
    assert not any("transformer.layers" in name for name in modules)
    checked = {(record.kind, record.layer) for record in attention(records)}
    assert sorted(kind for kind, _ in checked) == ["decoder"] * 2 + ["vision"] * 3
    rows = sum(record.finding.rows for record in attention(records) if record.kind == "decoder")
    assert answer["usage"]["prompt_tokens"] > 64
    assert rows == answer["usage"]["prompt_tokens"] * HEADS * len(LAYERS)
    assert not bed.bugs(records)
