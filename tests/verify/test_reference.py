"""The reference reads one expert at a time, and keeps its precision and the caller's state."""

import collections
import sys
import types
from unittest import mock

import pytest
import torch
import transformers as tf
from transformers.integrations import hub_kernels

from tests.support import checkpoints, vision_checkpoints
from tests.verify import imitated
from tests.verify.references import (
    Notes,
    diagnosis_of,
    in_float8,
    reference_of,
    rewritten,
    run_of,
    text,
    values_of,
)
from vllm_toy.errors import InputError
from vllm_toy.oracle.modules.diagnosis import weight_faults
from vllm_toy.reference.conversion import Conversions
from vllm_toy.reference.device import plain_kernels
from vllm_toy.reference.layout import Point
from vllm_toy.reference.run import Observer
from vllm_toy.reference.source import NoReference

EXPERTS = "model.layers.1.mlp"
_ROUTED = {"num_local_experts": 8, "num_experts_per_tok": 2}
_LLAMA4 = _ROUTED | {"intermediate_size_mlp": 192}


def written(folder, model_type, **settings):
    config = tf.AutoConfig.for_model(model_type, **checkpoints.TEXT | settings)
    checkpoints.randomise(tf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return folder


def logits_of(reference, inputs):
    return values_of(reference, inputs)[reference.output_point]


def counting_reads():
    return mock.patch.object(
        Conversions, "read_expert", autospec=True, side_effect=Conversions.read_expert
    )


@pytest.mark.parametrize(
    ("model_type", "settings", "takes_turns"),
    [
        ("mixtral", _ROUTED, True),  # Stored one by one.
        ("granitemoe", _ROUTED, True),  # Stored stacked.
        ("gpt_oss", _ROUTED, True),  # Transposed, with biases.
        ("llama4_text", _LLAMA4, False),  # One product with all experts.
    ],
)
def test_the_logits_are_transformers(tmp_path, model_type, settings, takes_turns):
    folder = written(tmp_path, model_type, **settings)
    # Narrow weights go through buffers that are reused.
    imitated.load(folder).save_pretrained(folder / "narrow")
    reference = reference_of(folder / "narrow")
    assert bool(reference.weights.taking_turns) == takes_turns
    model = imitated.load(folder / "narrow", torch.float32)
    requests = {Notes(): text(length, seed=length) for length in (30, 1, 4)}
    reference.run([run_of(inputs, notes) for notes, inputs in requests.items()])
    for notes, inputs in requests.items():
        expected = model(**inputs).logits[0].detach()
        torch.testing.assert_close(notes.at[reference.output_point], expected, atol=1e-3, rtol=0)


def test_stacks_are_transposed_only_if_they_are_stored_so(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [6, 5, 5]}
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    config = tf.Qwen3VLMoeConfig(
        text_config=checkpoints.TEXT | settings | {"rope_parameters": rope},
        vision_config=dict(vision_checkpoints.QWEN3),
    )
    model = checkpoints.randomise(tf.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)

    def transposed(tensors):
        return tensors | {name: x.mT.contiguous() for name, x in tensors.items() if x.ndim == 3}

    expected = model(**text()).logits[0].detach()
    for folder in (tmp_path, rewritten(tmp_path, tmp_path / "transposed", transposed)):
        reference = reference_of(folder, "float32")
        assert reference.weights.taking_turns
        torch.testing.assert_close(logits_of(reference, text()), expected, atol=1e-3, rtol=0)


def test_experts_in_float8_are_read_with_their_own_scales(checkpoint, tmp_path):
    quantised = reference_of(in_float8(checkpoint("qwen3_moe"), tmp_path / "quantised"))
    plain = reference_of(in_float8(checkpoint("qwen3_moe"), tmp_path / "plain", is_undone=True))
    assert quantised.weights.taking_turns
    torch.testing.assert_close(logits_of(quantised, text()), logits_of(plain, text()))


def test_each_chosen_expert_is_read_once_and_no_other(checkpoint):
    reference = reference_of(checkpoint("qwen3_moe"))
    chosen = set()
    experts = reference.model.get_submodule(f"{EXPERTS}.experts")
    experts.register_forward_pre_hook(lambda _, args: chosen.update(args[1].flatten().tolist()))
    with counting_reads() as read:
        reference.run([run_of(text(1, seed), Observer()) for seed in (0, 1, 2, 0)])
    name = f"{EXPERTS}.experts.down_proj"
    assert [call.args[2] for call in read.call_args_list if call.args[1] == name] == sorted(chosen)
    assert 2 < len(chosen) < 8


def test_kept_experts_are_not_read_again(checkpoint):
    reference = reference_of(checkpoint("qwen3_moe"))
    expected = logits_of(reference, text())
    reference.weights.keep_layers()
    logits_of(reference, text())
    with counting_reads() as read:
        assert torch.equal(logits_of(reference, text()), expected)
    assert not read.called


def test_runs_pass_every_point_in_their_order(checkpoint):
    order = collections.defaultdict(list)

    class Numbered(Observer):
        def __init__(self, number):
            self.number = number

        def visit(self, point, x):
            order[point].append(self.number)

    runs = [run_of(text(1 if seed else 30, seed), Numbered(seed)) for seed in range(6)]
    reference_of(checkpoint("qwen3_moe")).run(runs)
    assert Point(EXPERTS, True) in order
    assert set(map(tuple, order.values())) == {tuple(range(6))}


def test_a_missing_expert_leaves_no_reference(checkpoint, tmp_path):
    def without_one(tensors):
        return {name: x for name, x in tensors.items() if f"{EXPERTS}.experts.3." not in name}

    reference = reference_of(rewritten(checkpoint("qwen3_moe"), tmp_path, without_one))
    with pytest.raises(NoReference, match=f"no weights that fit {EXPERTS}.experts"):
        logits_of(reference, text())


def test_the_stated_sizes_follow_what_is_held_and_multiplied(tmp_path):
    def sizes(model_type, settings, count):
        folder = tmp_path / f"{model_type}{count}"
        written(folder, model_type, **settings | {"num_local_experts": count})
        reference = reference_of(folder)
        return torch.tensor([reference.peak_weight_bytes(), reference.active_parameters()])

    # Eight more experts add a row each to the routers of two layers, of which one is held.
    added = sizes("mixtral", _ROUTED, 12) - sizes("mixtral", _ROUTED, 4)
    assert added.tolist() == [4 * 8 * 128, 2 * 8 * 128]
    added = sizes("llama4_text", _LLAMA4, 12) - sizes("llama4_text", _LLAMA4, 4)
    assert added[0] > 4 * 8 * 3 * 128 * 192


def _without_second_half(weight):
    return torch.cat([weight[..., :32], 0 * weight[..., 32:]], dim=-1)


def _diagnosed(folder, path, name, change, world_size=1):
    reference = reference_of(folder)
    given = values_of(reference, text())[Point(path, False)]
    part = imitated.load(folder).float().get_submodule(path)
    with torch.no_grad():
        weight = part.get_parameter(name)
        weight.copy_(change(weight))
        result = part(given[None])
    result = result[0].view(given.shape)
    return diagnosis_of(reference, text(), path, given, result, world_size)


@pytest.mark.parametrize(
    ("name", "change", "world_size", "words"),
    [
        ("gate_up_proj", lambda x: x.roll(64, 1), 1, "halves of the outputs of experts.gate_up"),
        ("gate_up_proj", lambda x: 2 * x, 1, "experts.gate_up_proj is 2"),
        ("down_proj", _without_second_half, 2, "the share of rank 1 is missing"),
        ("down_proj", lambda x: x * (torch.arange(8) != 5)[:, None, None], 1, "for expert 5"),
    ],
)
def test_faults_in_the_weights_of_experts_are_named(checkpoint, name, change, world_size, words):
    found = _diagnosed(checkpoint("qwen3_moe"), EXPERTS, f"experts.{name}", change, world_size)
    assert words in found.explanations[0].evidence


def test_faults_that_are_left_untried_for_memory_are_listed(tmp_path):
    folder = written(tmp_path, "llama4_text", **_LLAMA4)
    fault = ("model.layers.1.feed_forward", "experts.gate_up_proj", lambda x: x.roll(192, 2))
    with mock.patch.object(weight_faults, "_MAX_STACK_BYTES", 2**20):
        found = _diagnosed(folder, *fault)
    words = "Faults in experts.gate_up_proj were not tried, for lack of memory."
    assert (found.verdict, words in found.explanations[0].evidence) == ("bug", True)


@pytest.mark.parametrize("name", ["abacus", "", "meta", "cuda:99", "cpu:1"])
def test_a_device_that_is_unknown_or_absent_is_refused(checkpoint, name):
    with pytest.raises(InputError, match="the reference"):
        reference_of(checkpoint("llama"), device=name)


def _precisions():
    ops = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.backends.cudnn.conv)
    return [torch.get_float32_matmul_precision(), *(op.fp32_precision for op in ops)]


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_callers_precision_and_random_state_are_neither_used_nor_changed(checkpoint, precision):
    folder = checkpoint("llama")
    seen = set()
    observer = Observer()
    observer.visit = lambda point, x: seen.update(_precisions())
    state = torch.get_rng_state()
    torch.set_float32_matmul_precision(precision)
    try:
        before = _precisions()
        reference_of(folder).run([run_of(text(), observer)])
        assert _precisions() == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {"highest", "ieee"}
    assert torch.equal(torch.get_rng_state(), state)


def test_on_a_gpu_an_installed_library_does_not_replace_transformers_formula():
    library = types.SimpleNamespace(scan=lambda x: "kernel")
    with mock.patch.dict(sys.modules, fast_scans=library):

        @hub_kernels.use_kernel_func_from_hub_with_fallback("scan", "fast_scans")
        def scan(x):
            return "formula"

    with plain_kernels(torch.device("cuda")):
        assert scan(None) == "formula"
    assert scan(None) == "kernel"


def test_a_full_device_costs_only_the_request_that_met_it(checkpoint):
    reference = reference_of(checkpoint("qwen3_moe"))
    expected = logits_of(reference, text(5))

    def allocate(module, args):
        if len(args[0]) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    reference.model.get_submodule(f"{EXPERTS}.experts.act_fn").register_forward_pre_hook(allocate)
    notes = Notes()
    errors = reference.run_apart([[run_of(text(60), Observer())], [run_of(text(5), notes)]])
    assert (str(errors[0]), errors[1]) == ("memory ran out", None)
    assert torch.equal(notes.at[reference.output_point], expected)
