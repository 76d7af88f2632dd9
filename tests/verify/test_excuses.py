"""Ties, coarser arithmetic and noise excuse only what they explain, and each excuse is counted."""

import contextlib
import functools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import vllm_toy
from tests.support import checkpoints
from tests.support.inputs import random_tokens
from tests.support.traces import toy_json
from tests.verify.engines import SHORT, engine, wrong_parts
from tests.verify.imitated import (
    answers_of,
    garbage_in_every,
    judged,
    judged_live,
    live_failures,
    load,
    write,
)
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.modules.batch import Batch, Logprobs
from vllm_toy.oracle.modules.case import PartSpec, pack
from vllm_toy.oracle.modules.examination import Examination
from vllm_toy.reference import routing
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.layout import Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import EXACT, Noise, Roundings
from vllm_toy.reference.routing import Role, Routing
from vllm_toy.reference.source import Formats, Source
from vllm_toy.results.report import PartResult
from vllm_toy.verification.batches import batch_of
from vllm_toy.verification.outputs import EndToEndPass, beside_parts

MLP = "model.layers.1.mlp"
FLOAT8 = "float8_e4m3fn"
LONG = [random_tokens(length, seed=length) for length in (150, 120)]
MANY_EXPERTS = {"n_routed_experts": 64, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
tanh_gelu = functools.partial(F.gelu, approximate="tanh")


def module(llm, path):
    return llm.apply_model(lambda model: model.get_submodule(path))[0]


@contextlib.contextmanager
def changed(part, change):
    """`change` gets the part's input and its output."""
    sound = part.forward
    with mock.patch.object(part, "forward", lambda x, *a, **k: change(x, sound(x, *a, **k))):
        yield


def in_bfloat16(x, output):
    return output.bfloat16().float()


def spoilt_where_tied(gate):
    """Only the rows whose second and third experts are level get a wrong result."""

    def change(x, output):
        best = F.linear(x, gate).float().topk(3).values
        return torch.where(best[..., 1:2] - best[..., 2:] < 0.01, 0.7 * output, output)

    return change


def large_router_bias(model):
    bias = model.get_submodule(f"{MLP}.gate").e_score_correction_bias
    bias.copy_(6.94 + 0.05 * torch.randn(bias.shape, generator=torch.Generator().manual_seed(0)))


PICKS = {
    "topk": lambda x: x.topk(1).indices[:, 0],
    "smallest": lambda x: torch.topk(-x, 1, largest=False)[1][:, 0],
    "max": lambda x: x.max(dim=-1)[1],
    "argmax": lambda x: torch.argmax(x, 1),
    "sort": lambda x: x.sort(descending=True).indices[:, 0],
    "argsort": lambda x: x.argsort(dim=-1)[:, -1],
}


@pytest.mark.parametrize("pick", PICKS)
@settings(max_examples=10, derandomize=True)
@given(st.permutations(range(6)))
def test_only_a_tie_is_overturned_however_the_router_picks(pick, order):
    scores = torch.tensor([[1.0, 0.9999, 0.5, 0.3, 0.2, 0.1], [1.0, 0.8, 0.5, 0.3, 0.2, 0.1]])
    scores = scores[:, order]
    shared = {}
    noisy = Roundings.of(Formats("bfloat16"))
    runs = [Noise(EXACT, routing=Routing(shared, Role.EXACT))]
    runs += [Noise(noisy, seed, Routing(shared, Role.NOISY)) for seed in range(3)]
    runs += [Noise(EXACT, routing=x) for x in routing.reroutings(shared, 1)]
    for noise in runs:
        noise.in_layer = True
        noise.routing.passed(None, len(scores))
        with noise:
            chosen = PICKS[pick](scores * 1)
    assert chosen.tolist() == [order.index(1), order.index(0)]
    assert routing.rivals_of(runs[0].choices, torch.arange(2)).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("family", "layers"), [("qwen3_moe", 2), ("qwen3_moe", 4), ("phimoe", 2), ("deepseek_v3", 3)]
)
def test_garbage_among_rerouted_logprobs_is_a_bug(tmp_path, family, layers):
    model = load(write(tmp_path, family, seed=11, num_hidden_layers=layers))
    sound = judged(tmp_path, answers_of(model, scored=30))
    faulty = judged(tmp_path, answers_of(model, scored=30, change=garbage_in_every(6)))
    assert (sound.verdict, faulty.verdict) == ("rounding", "bug")
    assert 0.5 < sound.reach.experts_used <= 1
    wrong = [position for request in faulty.requests for position in request.wrong_positions]
    assert {position % 6 for position in wrong} == {5}


def test_rerouted_logprobs_are_counted_and_so_are_the_experts(tmp_path):
    model = load(write(tmp_path, "qwen3_moe"))
    found = judged(tmp_path, answers_of(model, (150, 120)))
    assert found.verdict == "rounding"
    (gap,) = [gap for gap in found.unchecked if "rows of logprobs" in gap.what]
    assert (
        int(gap.what.split()[0])
        == sum(len(x.positions) for x in found.requests) - found.outputs.rows
    )
    assert judged(tmp_path, answers_of(model, (1,))).reach.experts_used == 2 / 8


@pytest.mark.engine
def test_a_fault_in_tied_rows_alone_is_a_bug(checkpoint, tmp_path):
    gate = load(checkpoint("qwen3_moe")).get_submodule(f"{MLP}.gate").weight
    with engine(checkpoint("qwen3_moe")) as llm, changed(module(llm, MLP), spoilt_where_tied(gate)):
        found = vllm_toy.verify(llm, LONG, save=tmp_path)
    assert list(wrong_parts(found)) == [MLP]
    assert toy_json("check", found.first.case)[0] == 1


def test_live_a_fault_in_tied_rows_alone_is_a_bug(checkpoint):
    folder = checkpoint("qwen3_moe")
    model = load(folder)
    sound = judged_live(folder, model)
    assert live_failures(sound) == set()
    assert {x for judged in sound for x in judged.experts[MLP][0]} == set(range(8))
    part = model.get_submodule(MLP)
    with changed(part, spoilt_where_tied(part.gate.weight)):
        faulty = judged_live(folder, model)
    assert {failure[:2] for failure in live_failures(faulty)} == {(MLP, "bug")}


def test_live_a_tie_along_a_compiled_path_does_not_excuse_garbage(tmp_path):
    def spoilt(x, logits):
        return logits.index_fill(1, torch.arange(5, 64, 6), 0.0)

    model = load(write(tmp_path, "qwen3_moe", num_hidden_layers=4))
    sound = judged_live(tmp_path, model, passes=2, by_path=True)
    with changed(model.lm_head, spoilt):
        (faulty,) = judged_live(tmp_path, model, passes=1, by_path=True)
    assert live_failures(sound) == set()
    assert sum(judged.num_tied for judged in sound) > 0
    assert len(faulty.failures[0].tokens) >= 8


@pytest.mark.engine
def test_a_router_that_picks_by_max_and_a_threshold_passes(tmp_path):
    with engine(write(tmp_path, "phimoe")) as llm:
        found = vllm_toy.verify(llm, LONG)
    assert found.verdict == "rounding", str(found)
    assert any("experts" in gap.why for gap in found.unchecked)


def test_live_a_router_that_picks_by_max_and_a_threshold_passes(tmp_path):
    passes = judged_live(tmp_path, load(write(tmp_path, "phimoe")))
    assert live_failures(passes) == set()
    assert sum(judged.num_tied for judged in passes) > 0


@pytest.mark.engine
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.thorough)])
def test_a_router_bias_that_is_rounded_to_bfloat16_is_a_bug(tmp_path, dtype):
    write(tmp_path, "deepseek_v3", change=large_router_bias, **MANY_EXPERTS)
    with engine(tmp_path, dtype=dtype) as llm:
        sound = vllm_toy.verify(llm, SHORT)
        bias = module(llm, f"{MLP}.gate").e_score_correction_bias
        with torch.inference_mode():
            bias.copy_(bias.bfloat16())
        faulty = vllm_toy.verify(llm, SHORT)
    assert sound.verdict == "rounding", str(sound)
    assert wrong_parts(faulty) == {MLP: "routing"}
    assert faulty.outputs.verdict != "precision_loss"


def test_live_a_router_bias_that_is_rounded_to_bfloat16_is_a_bug(tmp_path):
    model = load(write(tmp_path, "deepseek_v3", change=large_router_bias, **MANY_EXPERTS))
    assert live_failures(judged_live(tmp_path, model, passes=1)) == set()
    bias = model.get_submodule(f"{MLP}.gate").e_score_correction_bias
    bias.copy_(bias.bfloat16())
    failures = live_failures(judged_live(tmp_path, model, passes=1))
    assert {failure[:2] for failure in failures} == {(MLP, "bug")}


@pytest.mark.engine
def test_only_coarser_arithmetic_is_a_loss_of_precision(tmp_path):
    folder = write(tmp_path / "model", "gpt_neox", hidden_act="gelu")
    name = "gpt_neox.layers.1.mlp"
    with engine(folder, dtype="float32") as llm:
        paths = llm.collective_rpc("module_paths")[0]
        part = module(llm, next(path for path in paths if path.endswith("layers.1.mlp")))
        with changed(part, in_bfloat16):
            coarse = vllm_toy.verify(llm, SHORT)
        with changed(part, lambda x, output: output + 1e-4 * output.roll(1, -1)):
            finer_than_any_format = vllm_toy.verify(llm, SHORT)
        with mock.patch.object(part.act, "forward", tanh_gelu):
            other_formula = vllm_toy.verify(llm, SHORT, save=tmp_path)
    assert (coarse.verdict, coarse.outputs.verdict) == ("precision_loss", "precision_loss")
    assert wrong_parts(finer_than_any_format) == {name: "unexplained"}
    assert wrong_parts(other_formula) == {name: "activation"}
    assert toy_json("check", other_formula.first.case)[0] == 1


def test_live_only_coarser_arithmetic_is_a_loss_of_precision(tmp_path):
    model = load(write(tmp_path, "llama", hidden_act="gelu"), torch.float32)
    part = model.get_submodule(MLP)
    with changed(part, in_bfloat16):
        coarse = judged_live(tmp_path, model, "float32", passes=1)
    with mock.patch.object(part.act_fn, "forward", tanh_gelu):
        other_formula = judged_live(tmp_path, model, "float32", passes=1)
    assert live_failures(coarse) == {(MLP, "precision_loss", "coarser_dtype")}
    assert live_failures(other_formula) == {(MLP, "bug", "activation")}


@pytest.mark.parametrize(
    ("size", "verdict"), [(1e-4, "bug"), (2e-3, "precision_loss"), (0.1, "bug")]
)
def test_logprobs_lose_precision_only_by_as_much_as_tf32_does(checkpoint, size, verdict):
    def change(logits):
        return logits + size * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))

    folder = checkpoint("qwen3")
    answers = answers_of(load(folder, torch.float32), change=change)
    assert judged(folder, answers, "float32").verdict == verdict


@pytest.mark.parametrize(
    ("part", "change", "verdict"),
    [
        ("rounding", lambda x: x + 0.04 * x.roll(1, 1), "unchecked"),
        ("precision_loss", lambda x: x + 0.04 * x.roll(1, 1), "precision_loss"),
        ("unchecked", lambda x: x + 0.04 * x.roll(1, 1), "bug"),
        ("rounding", garbage_in_every(1), "bug"),
        ("precision_loss", garbage_in_every(1), "bug"),
        ("precision_loss", garbage_in_every(6), "bug"),
    ],
)
def test_parts_without_a_bug_excuse_only_what_they_can_add_up_to(checkpoint, part, change, verdict):
    folder = checkpoint("qwen3")
    answers = answers_of(load(folder), change=change)
    reference = ReferenceModel(Checkpoint(Source(str(folder))), Formats("bfloat16"))
    batches = [batch_of(*numbered, reference.checkpoint) for numbered in enumerate(answers)]
    free = EndToEndPass(reference)
    reference.run([run for runs in free.closer_runs(batches).values() for run in runs])
    alone = free.judge(answers)
    beside = beside_parts(alone, [PartResult(MLP, "mlp", Finding(Verdict(part)))])
    assert (alone.finding.verdict, beside.finding.verdict) == ("bug", verdict)


@pytest.mark.engine
@pytest.mark.parametrize(
    "family", ["granite_experts", pytest.param("mellum", marks=pytest.mark.thorough)]
)
def test_a_model_that_magnifies_rounding_passes(tmp_path, family):
    with engine(write(tmp_path, family)) as llm:
        found = vllm_toy.verify(llm, SHORT)
    assert found.verdict == "rounding", str(found)


def test_noise_so_wide_that_nothing_could_fail_is_no_pass(tmp_path):
    model = load(write(tmp_path, "granite", attention_multiplier=1.0))
    found = judged(tmp_path, answers_of(model), linear=FLOAT8)
    assert (found.verdict, found.outputs.verdict) == ("unchecked", "unchecked")
    assert {request.verdict for request in found.requests} == {"unchecked"}
    assert any("no error could show" in gap.why for gap in found.unchecked)


@pytest.mark.engine
def test_float8_weights_may_give_a_gain_under_their_noise(checkpoint):
    def with_gain(gain):
        with changed(module(llm, MLP), lambda x, output: gain * output):
            return wrong_parts(vllm_toy.verify(llm, SHORT))

    roundings = Roundings.of(Formats("bfloat16", linear=FLOAT8))
    in_float8 = mock.patch.object(Roundings, "of", return_value=roundings)
    with engine(checkpoint("qwen3")) as llm, in_float8:
        assert [with_gain(1.04), with_gain(1.15)] == [{}, {MLP: "gain"}]


@pytest.mark.parametrize(
    ("formats", "words"),
    [
        ({}, "float16"),
        ({"rounds_logits": True}, "bfloat16"),
        ({"linear": FLOAT8}, "float16 (with float8_e4m3fn in linear layers)"),
        ({"kv_cache": FLOAT8}, "float16 (with float8_e4m3fn in the KV cache)"),
    ],
)
def test_a_verdict_names_the_noise_that_it_allowed(checkpoint, formats, words):
    folder = checkpoint("qwen3")
    found = judged(folder, answers_of(load(folder, torch.float16), (20,)), "float16", **formats)
    assert (found.outputs.dtype, found.reach.noise) == (words, words)


@pytest.mark.thorough
def test_a_repeated_token_under_a_rounded_rope_table_is_no_gain():
    layer = "model.layers.7"
    path = f"{layer}.self_attn"
    generator = random.Random(0)
    prompt = [generator.randrange(100, 20000) for _ in range(7 * 256)][-256:]
    tokens = torch.tensor([[*prompt, 216, *[33] * 14]])  # As the model goes on: " 1111...".
    model = load(checkpoints.SMOLLM)
    del model.model.layers[8:]
    held = {}

    def note(module, args, keywords, output):
        held[Point(path, False)] = keywords["hidden_states"][0]
        held[Point(path, True)] = output[0][0].float()

    with model.get_submodule(path).register_forward_hook(note, with_kwargs=True), torch.no_grad():
        model.model(tokens)
    source = Source(checkpoints.SMOLLM)
    formats = Formats("bfloat16")
    reference = ReferenceModel(Checkpoint(source), formats)
    spec = PartSpec(source, formats, path, "attention", str(Point(path, True)), (layer,), 256)
    scores = Logprobs(torch.tensor([0]), torch.tensor([[0, 1]]), torch.zeros(1, 2))
    batch = Batch.of_request(0, {"input_ids": tokens}, 256, scores)
    is_decode = torch.arange(tokens.shape[1]) >= 256

    def examined(gain):
        result = {Point(path, True): gain * held[Point(path, True)]}
        return Examination(reference, pack(batch, held | result, is_decode), spec).run(False)

    sound = examined(1.0)
    assert sound.diagnosis.verdict == "rounding"
    assert 0.01 < sound.errors.gain.median() < sound.errors.gain_floor.median()
    assert examined(1.03).diagnosis.causes == ("gain",)
