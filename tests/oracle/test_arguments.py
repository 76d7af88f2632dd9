import pytest
import torch

from scripts.benchmarks.verdicts import kernels
from tests.oracle.calls import qkv
from vllm_toy import check_attention
from vllm_toy.errors import InputError


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"causal": True}, "did you mean 'is_causal'"),
        ({"is_causal": torch.ones(16, 16, dtype=torch.bool)}, "True or False"),
        ({"is_causal": torch.ones(16, 16).numpy()}, "True or False"),
        ({"window": 0}, "window must be"),
        ({"window": 2.5}, "window must be"),
        ({"scale": float("nan")}, "scale must be"),
        ({"seq_lens": [0, 6, 16]}, "not offsets"),
        ({"attn_mask": torch.ones(16, 16, dtype=torch.long)}, "ambiguous"),
        ({"attn_mask": torch.ones(3, 5)}, "does not fit"),
        ({"sinks": [1.0, 2.0]}, "one value per head"),
        ({"key_indices": torch.full((16, 2), 16)}, "below 16"),
        ({"kv_heads": [0, 1]}, "kv_heads must"),
        ({"dtype": "int4"}, "dtype must be one of"),
        ({"max_rows": 0}, "max_rows must be"),
        ({"layout": "NHD"}, r"must be \[N, H, D\]"),
    ],
)
def test_bad_keywords_get_one_line(spec, words):
    q, k, v = qkv()
    with pytest.raises(InputError, match=words) as error:
        check_attention(q, k, v, q, **spec)
    assert "\n" not in str(error.value)


def test_mismatched_shapes():
    q, k, v = qkv()
    with pytest.raises(InputError, match="same head size"):
        check_attention(q, k[..., :8], v, q)
    with pytest.raises(InputError, match="another layout"):
        check_attention(q, k, v, q.transpose(1, 2))


def test_empty_tensors_are_not_a_pass():
    q, k, v = qkv()
    assert check_attention(q[:, :, :0], k, v, q[:, :, :0]).verdict == "unchecked"


def test_a_widened_output_gives_itself_away():
    tensors = qkv()
    arrays = [x.float().numpy() for x in (*tensors, kernels.tiled(*tensors))]
    assert "dtype='bfloat16'" in str(check_attention(*arrays))
    assert check_attention(*arrays, dtype="bfloat16").verdict == "rounding"


def test_tensors_in_another_layout():
    tensors = qkv()
    swapped = [x.transpose(1, 2) for x in (*tensors, kernels.tiled(*tensors))]
    assert check_attention(*swapped, layout="BLHD").verdict == "rounding"
    finding = check_attention(*swapped)
    assert finding.causes == ("layout",)
    assert "layout='BLHD'" in str(finding)


def test_an_output_that_was_reshaped_instead_of_transposed():
    tensors = qkv()
    output = kernels.tiled(*tensors)
    assert check_attention(*tensors, output.transpose(1, 2).reshape(output.shape)).causes == (
        "layout",
    )
