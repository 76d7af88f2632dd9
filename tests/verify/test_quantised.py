"""Checkpoints that other libraries packed come back as the weights that they stand for."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig

from vllm_toy.reference.checkpoint import TensorFiles
from vllm_toy.reference.quantisation import dequantise, quantisation_of
from vllm_toy.reference.source import NoReference

OUTPUTS = 48
INPUTS = 64
GROUP = 32


@pytest.fixture
def read_back(tmp_path):
    def read(declared, **tensors):
        path = tmp_path / "model.safetensors"
        save_file({f"proj.{name}": x.contiguous() for name, x in tensors.items()}, path)
        quantisation = quantisation_of(PreTrainedConfig(quantization_config=declared))
        return dequantise(TensorFiles([path]), "proj.weight", quantisation)

    return read


def grouped(bits):
    """Levels `[outputs, inputs]` from 0, a scale for each group, and those scales spread."""
    scales = torch.rand(OUTPUTS, INPUTS // GROUP) + 0.5
    levels = torch.randint(2**bits, (OUTPUTS, INPUTS), dtype=torch.int32)
    return levels, scales, scales.repeat_interleave(GROUP, dim=1)


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq(read_back, bits):
    from vllm.model_executor.layers.quantization.utils.quant_utils import pack_rows

    levels, scales, spread = grouped(bits)
    words = pack_rows(levels.T, bits, INPUTS, OUTPUTS)
    weight = read_back({"quant_method": "gptq", "bits": bits}, qweight=words, scales=scales.T)
    assert torch.equal(weight, (levels - 2 ** (bits - 1)) * spread)


def test_awq(read_back):
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

    levels, scales, spread = grouped(4)
    zeros = torch.randint(16, scales.shape, dtype=torch.int32)
    weight = read_back(
        {"quant_method": "awq", "bits": 4},
        qweight=awq_pack(levels.T, 4, INPUTS, OUTPUTS),
        qzeros=awq_pack(zeros.T, 4, INPUTS // GROUP, OUTPUTS),
        scales=scales.T,
    )
    assert torch.equal(weight, (levels - zeros.repeat_interleave(GROUP, dim=1)) * spread)


def test_compressed_tensors(read_back):
    from compressed_tensors.compressors import pack_to_int32

    levels, scales, spread = grouped(4)
    declared = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"weights": {"num_bits": 4}}},
    }
    weight = read_back(
        declared,
        weight_packed=pack_to_int32((levels - 8).to(torch.int8), 4),
        weight_scale=scales,
        weight_shape=torch.tensor(levels.shape),
    )
    assert torch.equal(weight, (levels - 8) * spread)


def test_float8_in_blocks_that_do_not_divide_the_matrix(read_back):
    levels = torch.randn(OUTPUTS, INPUTS).to(torch.float8_e4m3fn)
    scales = torch.rand(2, 2) + 0.5
    declared = {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}
    weight = read_back(declared, weight=levels, weight_scale_inv=scales)
    spread = torch.kron(scales, torch.ones(GROUP, GROUP))[:OUTPUTS]
    assert torch.equal(weight, levels.float() * spread)


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes, which we cannot undo"),
        ({"quant_method": "gptq", "bits": 3}, "with 3 bits"),
        ({"quant_method": "gptq"}, "cannot read its settings"),
        ({"quant_method": "fp8"}, "it has no weight_scale"),
        (None, "does not say how"),
    ],
)
def test_what_cannot_be_undone_is_refused(read_back, declared, words):
    with pytest.raises(NoReference, match=words):
        read_back(declared, weight=torch.ones(4, 4).to(torch.float8_e4m3fn))
