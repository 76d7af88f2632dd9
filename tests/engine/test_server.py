"""`vllm serve` as users type it: a Pixtral on two ranks, with every call checked."""

import contextlib
import json
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from PIL import Image

from tests.support.engines import serve
from tests.support.inputs import messages, noise_images, random_tokens
from tests.support.traces import blamed, new_records, toy_json
from vllm_toy import load_trace

VISION = "vision_encoder.transformer.layers.1.attention"
DECODER = "language_model.model.layers.1.self_attn.attn"
SECRET = "a very private question"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("served") / "new directory"


@pytest.fixture(scope="module")
def server(checkpoint, trace):
    flags = ["--plugin", "vllm_toy", "--toy-shadow", trace, "--toy-shadow-budget", "all"]
    flags += [
        "--toy-shadow-model",
        "--toy-shadow-tensors",
        "*.layers.0.*",
        "--tensor-parallel-size",
        2,
        "--max-model-len",
        2048,
    ]
    with serve(
        checkpoint("pixtral"), trace.with_name("log"), *flags, "--limit-mm-per-prompt", {"image": 3}
    ) as running:
        yield running


def test_it_answers_with_every_layer_checked_on_both_ranks(server, trace):
    assert server.chat(messages(noise_images(), SECRET))["usage"]["completion_tokens"] == 4
    code, report = toy_json("report", trace)
    assert (code, report["verdict"]) == (0, "rounding")
    assert [(layer["kind"], layer["heads_checked"]) for layer in report["layers"]] == [
        ("vision", 4)
    ] * 3 + [("decoder", 4)] * 2
    assert {(record.rank, record.first_head) for record in load_trace(trace)} == {(0, 0), (1, 2)}
    assert server.metric('vllm_toy_shadow_checks_total{verdict="rounding"}') == report["checks"]
    assert 0 < server.metric("vllm_toy_shadow_worst_budget_ratio") <= 1
    assert "vllm:num_requests_running" in server.http.get("/metrics").text
    # The projections around attention need the heads of both ranks.
    assert {part["verdict"] for part in report["parts"]} == {"rounding"}
    assert {"attention", "mlp", "logits"} <= {part["kind"] for part in report["parts"]}


def test_the_log_says_what_was_replaced_and_where_it_runs(server):
    assert (
        server.log.count(
            "vllm_toy replaced Pixtral's vision attention in vision_encoder (3 layers) "
            "with its CPU back end"
        )
        == 2
    )
    assert "No accelerator was found" in server.log
    assert "Unknown vLLM environment variable" not in server.log


def test_the_trace_is_private_and_holds_no_prompt(server, trace):
    server.chat(messages(noise_images(1), SECRET))
    for path in (trace, *trace.rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
        assert path.is_dir() or b"private" not in path.read_bytes()


@pytest.mark.parametrize("layer", [VISION, DECODER])
def test_kept_tensors_give_the_weights_behind_the_output(server, trace, layer):
    with new_records(trace) as records:
        server.chat(messages(noise_images(len(layer))))
    attention = [record for record in records if record.stage == "attention" and record.rank == 1]
    assert not any(record.tensors for record in attention if record.layer == layer)
    record = next(record for record in attention if record.layer == layer.replace(".1.", ".0."))
    opened = load_trace(trace)
    tensors = opened.tensors(record)
    assert {
        "query_before_rope",
        "key_before_rope",
        "query",
        "key",
        "value",
        "output",
        "projected",
    } <= tensors.keys()
    weights, (_, value) = opened.attention_weights(record, head=3), opened.head_kv(record, head=3)
    assert (weights @ value.double() - tensors["output"][:, 1]).abs().max() < 0.05


def test_streaming_gives_the_same_text(server):
    body = {
        "prompt": random_tokens(20, 0, 5000),
        "temperature": 0,
        "max_tokens": 6,
        "return_token_ids": True,
    }
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        chunks = [
            json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")
        ]
    assert len(chunks) > 1
    streamed = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert streamed == server.post("/v1/completions", **body)["choices"][0]["token_ids"]


def test_sampler_options_take_effect_or_are_refused_by_name(server):
    def tokens(**body):
        return server.complete([1, 2000], return_token_ids=True, **body)["choices"][0]["token_ids"]

    assert tokens(logit_bias={"3000": 100}) == [3000] * 4
    assert set(tokens(allowed_token_ids=[4000, 4001], temperature=2)) <= {4000, 4001}
    assert (
        tokens(temperature=2, top_k=1)
        == tokens(temperature=2, top_p=1e-6)
        == tokens(temperature=1, min_p=1)
        == tokens()
    )
    assert len(tokens(stop_token_ids=tokens()[:1], min_tokens=3)) >= 3
    choice = server.complete([1, 2000], structured_outputs={"choice": ["red", "blue"]})["choices"][
        0
    ]
    assert choice["text"] in ("red", "blue")
    refused = server.http.post(
        "/v1/completions", json={"prompt": "a", "allowed_token_ids": list(range(5000))}
    )
    assert refused.status_code == 400
    assert "allowed_token_ids" in refused.text


PLANTED = [
    ("image_boundary", VISION, "mask_dropped"),
    ("vision_pairing", VISION, "rope_pairing"),
    ("vision_table_zeroed", VISION, "rope_missing"),
    ("decoder_pairing", DECODER.removesuffix(".attn"), "rope_pairing"),
    ("block_table", DECODER, "kv_history"),
    ("lost_write", DECODER, "kv_history"),
    ("overwritten_slot", DECODER, "kv_history"),
    ("causal_dropped", DECODER, "causal_dropped"),
    ("scale", DECODER, "scale"),
    ("last_row_unwritten", DECODER, "output_unwritten"),
]


def assert_blamed(records, layer, cause):
    # One decode row may be too little to tell a small fault from coarse rounding.
    assert blamed(record for record in records if record.finding.verdict == "bug") == {
        layer: {cause}
    }
    assert blamed(records).keys() == {layer}


@contextlib.contextmanager
def planted(server, *arguments):
    server.rpc("plant", *arguments)
    try:
        yield
    finally:
        server.rpc("unplant")
        server.http.post(
            "/reset_prefix_cache"
        ).raise_for_status()  # It may hold what the fault wrote.


@pytest.mark.parametrize(
    ("seed", "planting"), list(enumerate(PLANTED, 100)), ids=[each[0] for each in PLANTED]
)
def test_a_fault_is_blamed_on_its_layer_and_cause_alone(server, trace, seed, planting):
    fault, module, cause = planting
    with planted(server, fault, module), new_records(trace) as records:
        request = server.chat(messages(noise_images(seed)))["id"]
    assert_blamed(records, VISION if module == VISION else DECODER, cause)
    assert all(record.request.startswith(request) for record in records)
    assert server.metric(f'vllm_toy_shadow_causes_total{{cause="{cause}"}}') > 0
    assert f"bug ({cause}" in server.log
    for saved in (record for record in records if record.case and record.finding.verdict == "bug"):
        code, finding = toy_json("check", f"{saved.run}/{saved.case}")
        assert (code, finding["causes"][0], len(finding["head_ratios"])) == (1, cause, 1)


def test_a_fault_on_one_rank_gets_its_rank_and_global_head(server, trace):
    with planted(server, "scale", DECODER, "1"), new_records(trace) as records:
        server.complete(random_tokens(40, 1, 5000))
    assert_blamed(records, DECODER, "scale")
    failed = [record for record in records if record.failed]
    assert {record.rank for record in failed} == {1}
    assert {record.finding.worst.head for record in failed} <= {2, 3}


@pytest.mark.parametrize("breakage", ["break_the_checker", "break_the_taps"])
def test_an_error_in_the_shadow_leaves_the_answer_alone(server, breakage):
    def answer():
        return server.complete([1, 2000, 3000], logprobs=1)["choices"][0]["logprobs"]

    sound, errors, logged = (
        answer(),
        server.metric("vllm_toy_shadow_errors_total"),
        server.log.count("Shadow mode hit an error"),
    )
    server.rpc(breakage)
    try:
        assert answer() == sound
    finally:
        server.rpc("unplant")
    assert server.metric("vllm_toy_shadow_errors_total") >= errors + 16
    assert server.log.count("Shadow mode hit an error") == logged + 2  # Once per worker.


def test_a_crowd_with_odd_images_and_hang_ups_leaves_it_standing(server, trace):
    odd = [
        Image.new("RGB", (1, 1)),
        Image.new("RGB", (3000, 20), "red"),
        Image.new("L", (50, 70), 128),
        Image.new("RGBA", (64, 40)),
    ]
    corrupt = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAAB"

    def visit(number):
        kind = number % 8
        images = (
            [corrupt]
            if kind == 4
            else [odd[kind]]
            if kind < 4
            else noise_images(number)[: kind - 4]
        )
        body = {"messages": messages(images, f"Visitor {number}"), "max_tokens": 3}
        if kind != 5:
            return server.http.post("/v1/chat/completions", json=body).status_code == (
                400 if kind == 4 else 200
            )
        with contextlib.suppress(httpx.ReadTimeout):
            server.http.post(
                "/v1/chat/completions",
                json=body | {"max_tokens": 1500, "ignore_eos": True},
                timeout=2,
            )
        return True

    errors = server.metric("vllm_toy_shadow_errors_total")
    with new_records(trace) as records, ThreadPoolExecutor(64) as pool:
        assert all(list(pool.map(visit, range(64))))
    assert len({record.request for record in records}) >= 48
    assert not blamed(records)
    assert server.metric("vllm_toy_shadow_errors_total") == errors
    for _ in range(60):
        if (held := server.rpc("shadow_holdings")) == [{"requests": 0, "histories": 0}] * 2:
            break
        time.sleep(0.5)
    assert held == [{"requests": 0, "histories": 0}] * 2


def test_a_deleted_directory_is_logged_once_and_counted(server, trace):
    logged, moved = (
        server.log.count("No such file or directory"),
        trace.rename(trace.with_name("gone")),
    )
    try:
        assert server.complete([1, 2000, 3000])["usage"]["completion_tokens"] == 4
    finally:
        moved.rename(trace)
    assert (
        server.metric("vllm_toy_shadow_unrecorded_total") == 2 * 2 * 2 * 4
    )  # Ranks, layers, stages, steps.
    assert server.log.count("No such file or directory") == logged + 2
