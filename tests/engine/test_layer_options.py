"""Shadow mode takes a layer's scale, window and softcap from transformers, not from the engine."""

import contextlib
import functools
import inspect
import json
from unittest import mock

import pytest

from tests.engine.compare import greedy
from tests.support import checkpoints
from tests.support.in_process import in_process
from tests.support.inputs import random_tokens
from tests.support.traces import blamed, new_records, toy_json
from tests.verify import boundary_models
from vllm_toy.integration.attention import remember_arguments

FULL, SLIDING = "full_attention", "sliding_attention"
# By layer of a Gemma 2 with a window of 24 and a softcap of 4: its type, its fault and the cause.
FAULTS = [
    (FULL, {"per_layer_sliding_window": 24}, "wrong_keys"),
    (SLIDING, {"per_layer_sliding_window": None}, "window_dropped"),
    (SLIDING, {"per_layer_sliding_window": 25}, "window_off_by_one"),
    (SLIDING, {"per_layer_sliding_window": 16}, "wrong_keys"),
    (FULL, {"logits_soft_cap": None}, "softcap_dropped"),
    (FULL, {"logits_soft_cap": 5.0}, "softcap_wrong"),
    (FULL, {"scale": 32**-0.5}, "scale"),
    (SLIDING, {}, None),
]


def name_of(depth):
    return f"model.layers.{depth}.self_attn.attn"


@contextlib.contextmanager
def built_with(changes, kind="Attention"):
    """The model gives its layers other arguments. `changes` holds them by the layer's depth."""
    from vllm.model_executor.layers import attention

    remember_arguments()
    layer_class = getattr(attention, kind)
    sound = layer_class.__init__

    @functools.wraps(sound)
    def build(*args, **kwargs):
        bound = inspect.signature(sound).bind(*args, **kwargs)
        depth = next(int(x) for x in bound.arguments["prefix"].split(".") if x.isdecimal())
        given = dict(bound.arguments) | changes.get(depth, {})
        extras = given.pop("extra_impl_args", {})
        sound(given.pop("self"), **given, **extras)

    with mock.patch.object(layer_class, "__init__", build):
        yield


def shadowed(model, trace, **options):
    toy = {"replace": False, "shadow": trace, "shadow_budget": "all"}
    return in_process(model, toy, max_model_len=128, **options)


def generate(llm, length=60):
    llm.generate({"prompt_token_ids": random_tokens(length, length)}, greedy(3))


def report_of(model, trace, **options):
    with shadowed(model, trace, **options) as llm:
        generate(llm)
    return toy_json("report", trace)


def notes_of(report):
    return [" ".join(layer["notes"]) for layer in report["layers"] if not layer["unchecked"]]


def write(folder, model_type, **settings):
    with mock.patch.dict(checkpoints.DECODERS, new=(model_type, checkpoints.TEXT | settings)):
        checkpoints.write_decoder(folder, "new")
    return folder


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.thorough)])
def test_each_wrong_option_is_a_bug_with_its_cause(tmp_path, dtype):
    layer_types = [kind for kind, _, _ in FAULTS]
    model = tmp_path / "model"
    checkpoints.write_decoder(
        model, "gemma2", num_hidden_layers=len(FAULTS), layer_types=layer_types
    )
    changes = {depth: change for depth, (_, change, _) in enumerate(FAULTS)}
    trace = tmp_path / "trace"
    with built_with(changes), new_records(trace) as records:
        code, report = report_of(model, trace, dtype=dtype)
    causes = {name_of(depth): {cause} for depth, (_, _, cause) in enumerate(FAULTS) if cause}
    assert blamed(records) == causes
    assert {record.finding.verdict for record in records} == {"bug", "rounding"}
    words = "built this layer with a window of 24, where transformers applies no window"
    assert words in next(str(x.finding) for x in records if x.layer == name_of(0) and x.failed)
    assert code == 1
    assert words in notes_of(report)[0]


def test_a_window_that_the_family_does_not_have_is_a_bug_once_it_hides_a_key(checkpoint, tmp_path):
    """Unmodified vLLM applies it in a Llama, and transformers does not."""
    with shadowed(checkpoint("llama"), tmp_path, hf_overrides={"sliding_window": 32}) as llm:
        with new_records(tmp_path) as short:
            generate(llm, 20)
        with new_records(tmp_path) as long:
            generate(llm, 40)
    assert short
    assert not blamed(short)
    assert blamed(long) == {name_of(0): {"wrong_keys"}, name_of(1): {"wrong_keys"}}


@pytest.mark.parametrize(
    ("family", "kind", "scale"),
    [
        ("deepseek_v3", "MLAAttention", 48**-0.5),  # Without YaRN's factor.
        ("opt", "Attention", 1.0),  # Right only if the query were scaled, as in transformers.
        ("bloom", "Attention", 0.2),
    ],
)
def test_a_wrong_scale_is_a_bug_wherever_transformers_keeps_its_own(
    checkpoint, tmp_path, family, kind, scale
):
    with built_with({1: {"scale": scale}}, kind), new_records(tmp_path) as records:
        report_of(checkpoint(family), tmp_path)
    ((layer, causes),) = blamed(records).items()
    assert (".1." in layer, causes) == (True, {"scale"})


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"hf_overrides": {"sliding_window": 10, "attn_logit_softcapping": 2.0}}),
        ("gemma2", {"hf_overrides": {"query_pre_attn_scalar": 50, "layer_types": [SLIDING, FULL]}}),
        ("mistral", {"hf_overrides": {"sliding_window": 16, "layer_types": [FULL, SLIDING]}}),
        ("granite_scaled", {}),
        ("opt", {"model_impl": "transformers"}),
        *(pytest.param(name, {}, marks=pytest.mark.thorough) for name in checkpoints.DECODERS),
    ],
    ids=str,
)
def test_a_sound_engine_passes_by_transformers_options(checkpoint, tmp_path, family, options):
    _, report = report_of(checkpoint(family), tmp_path, **options)
    assert {x["verdict"] for x in report["layers"] if not x["unchecked"]} == {"rounding"}
    assert not any("from the engine" in x or "built this layer" in x for x in notes_of(report))


def test_either_window_passes_where_vllm_differs_on_purpose(tmp_path):
    window = {"sliding_window": 24, "layer_types": [SLIDING, FULL], "logit_scale": 1.0}
    model = write(tmp_path / "model", "cohere2", **window)
    trace = tmp_path / "trace"
    with shadowed(model, trace, enable_prefix_caching=False) as llm:
        kernel = llm.apply_model(lambda model: model.get_submodule(name_of(0)).impl)[0]
        found = {}
        for size in (25, 24, 23):
            with mock.patch.object(kernel, "sliding_window", size), new_records(trace) as records:
                generate(llm)
            found[size] = list(blamed(records))
    assert found == {25: [], 24: [], 23: [name_of(0)]}
    sliding, full = notes_of(toy_json("report", trace)[1])
    assert "a window of 25 on purpose, and transformers applies a window of 24" in sliding
    assert "window" not in full


def test_a_window_that_a_flag_turns_off_is_not_missed(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    model = write(tmp_path / "model", "mistral", sliding_window=24)
    code, report = report_of(model, tmp_path / "trace", disable_sliding_window=True)
    assert code == 0
    assert all("--disable-sliding-window" in notes for notes in notes_of(report))


def test_the_report_says_when_the_options_are_the_engines(tmp_path):
    model = write(tmp_path / "model", "llama")
    path = model / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"architectures": ["OwnForCausalLM"]})
    )
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    with mock.patch.dict(ModelRegistry.models):
        ModelRegistry.register_model("OwnForCausalLM", LlamaForCausalLM)
        code, report = report_of(model, tmp_path / "trace")
    assert code == 0
    assert all("come from the engine" in notes for notes in notes_of(report))
    assert "transformers has no OwnForCausalLM" in notes_of(report)[0]


def test_fast_prefill_blames_no_layer(tmp_path):
    """The layers that share another's keys get only the tokens that are sampled from."""
    model = boundary_models.write(tmp_path / "model", "gemma4_shared")
    trace = tmp_path / "trace"
    prompts = [{"prompt_token_ids": random_tokens(length, length)} for length in (5, 50, 70)]
    options = {"kv_sharing_fast_prefill": True, "max_num_batched_tokens": 48}
    with shadowed(model, trace, **options) as llm, new_records(trace) as records:
        llm.generate(prompts, greedy(3))
    assert {record.phase for record in records} == {"prefill", "decode"}
    assert not blamed(records)
    _, report = toy_json("report", trace)
    reasons = {layer["unchecked"] for layer in report["layers"]}
    borrowing = "fast prefill hands its queries to another layer's kernel"  # From vLLM 0.36 on.
    assert reasons - {borrowing} == {None, "it reads another layer's KV cache"}
    assert not any("from the engine" in notes for notes in notes_of(report))


def test_an_error_of_ours_in_reading_the_options_is_counted(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_toy.oracle.attention.layer_options._inline", lambda _: 1 / 0)
    code, report = report_of(checkpoint("llama"), tmp_path)
    assert (code, "Errors hit 1 of" in report["summary"]) == (3, True)
    assert "an error of its own (ZeroDivisionError" in notes_of(report)[0]
