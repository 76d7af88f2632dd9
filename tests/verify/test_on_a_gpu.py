"""A reference on a GPU gives the values and the verdicts of one on the CPU."""

import pytest
import torch

from tests.verify import imitated, on_a_device
from tests.verify.references import in_float8, reference_of, text, values_of
from vllm_toy.reference.source import NoReference
from vllm_toy.verification.judging import Judging

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "qwen3_next", "qwen2_5_vl"])
def test_values_and_causes_are_the_cpus(checkpoint, family):
    on_a_device.check(checkpoint(family), "cuda")


def test_float8_experts_and_a_float8_cache(checkpoint, tmp_path):
    folder = in_float8(checkpoint("qwen3_moe"), tmp_path)
    on_a_device.check(folder, "cuda", kv_cache="float8_e4m3fn")


@pytest.mark.parametrize(("gain", "verdict"), [(1.0, "rounding"), (1.1, "bug")])
def test_logprobs_get_the_cpus_verdict(checkpoint, gain, verdict):
    folder = checkpoint("qwen3_moe")
    answers = imitated.answers_of(imitated.load(folder), change=lambda logits: gain * logits)
    for device in ("cpu", "cuda"):
        judging = Judging(reference_of(folder, device=device), "cpu", answers)
        assert judging.outputs_only("there is no engine").outputs.verdict == verdict


def test_tf32_and_the_random_state_are_left_to_the_caller(checkpoint):
    folder = checkpoint("llama")
    state = torch.cuda.get_rng_state()
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        references = [reference_of(folder, "float32", x) for x in ("cuda", "cpu")]
        logits = [values_of(x, text(200))[x.output_point] for x in references]
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    on_a_device.assert_same(*logits, most=2e-4)  # TF32 rounds by as much in every op.
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_full_gpu_is_reported(checkpoint):
    reference = reference_of(checkpoint("llama"), device="cuda")
    mlp = reference.model.get_submodule("model.layers.1.mlp")
    mlp.register_forward_pre_hook(lambda _, args: args[0].new_empty(2**40))
    with pytest.raises(NoReference, match="memory ran out"):
        values_of(reference, text())
